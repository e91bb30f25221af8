pytest_plugins = ["tests.support.plugin", "tests.support.fixtures", "tests.support.job_fixtures"]


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=1, help="chooses the order of the faults, their nodes and their steps")
    parser.addoption("--faults", type=int, default=20)
    parser.addoption("--minutes", type=float, default=180, help="after these, no further fault is injected")
