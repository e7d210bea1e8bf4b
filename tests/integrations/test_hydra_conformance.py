"""Hydra's own suites for launchers, from the installed package."""

import pytest
from hydra.core.plugins import Plugins
from hydra.test_utils import launcher_common_tests as suites

pytestmark = pytest.mark.slow

Plugins.instance()  # before the suites' fixture saves the singletons, which would otherwise lack the plugins' configs


@pytest.mark.parametrize(("launcher_name", "overrides"), [("foldrunner", ["hydra.launcher.n_jobs=2"])])
class TestLauncher(suites.LauncherTestSuite):
    pass


@pytest.mark.parametrize(
    ("launcher_name", "overrides"), [("foldrunner", ["hydra.launcher.n_jobs=2", "hydra.sweeper.max_batch_size=2"])]
)
class TestBatchedSweeper(suites.BatchedSweeperTestSuite):
    pass


@pytest.mark.parametrize(("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=foldrunner"])])
class TestIntegration(suites.IntegrationTestSuite):
    pass
