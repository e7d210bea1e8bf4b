"""The only code that knows the GPU driver or the operating system."""

# Holds the supervisor's pid, by which a command's own process knows itself from those below it.
SUPERVISOR_VARIABLE = "FOLDRUNNER_SUPERVISOR"
