import gc


def pytest_collection_finish():
    """Spare the collector the imported modules: walking them took a sixth of the suite's time."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)
