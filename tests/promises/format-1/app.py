import hydra


@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(cfg):
    return {"dice": cfg.base + cfg.fold / 4, "notes": "fine"}


if __name__ == "__main__":
    main()
