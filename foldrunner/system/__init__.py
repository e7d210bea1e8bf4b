"""The only code that knows the GPU driver or the operating system."""
