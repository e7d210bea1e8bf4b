"""The UNet trials as a Hydra app, for Hydra's joblib launcher."""

import hydra
import unet


@hydra.main(config_path=None, version_base=None)
def main(config) -> float:
    return unet.fit(config.fold)


if __name__ == "__main__":
    main()
