"""Imported last by the bare fork server, so that its forks copy as few pages as foldrunner's."""

import gc

gc.freeze()
