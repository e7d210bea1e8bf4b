"""The only code that knows the GPU driver or the operating system."""

KEEPER_VARIABLE = "FOLDRUNNER_KEEPER"  # the keeper's pid, by which a command's own process knows itself from others
