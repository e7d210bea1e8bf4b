"""A small MONAI segmentation study on generated volumes."""
