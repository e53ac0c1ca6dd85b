"""An editable install finds any folder, so only these tests notice one missing from the wheel."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def source_packages():
    """The installed name and the folder of everything that holds Python source."""
    return {
        ".".join([package, *module.parent.relative_to(ROOT / folder).parts]): module.parent
        for package, folder in SETUPTOOLS["package-dir"].items()
        for module in (ROOT / folder).rglob("*.py")
    }


def test_the_packages_list_matches_the_source_tree():
    assert sorted(SETUPTOOLS["packages"]) == sorted(source_packages())


def test_every_package_has_an_init_file():
    packages = source_packages()
    assert [name for name in packages if not (packages[name] / "__init__.py").exists()] == []
