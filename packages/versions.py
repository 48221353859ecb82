"""Labels each build with a digest of its sources. Hatchling runs this; nothing installs it.

pip keeps what is installed if the version is the same, whatever commit it is told to install. A
digest changes with the code, and needs no tags, no history and no git. The five packages share
one, so that each can demand siblings that were built from the same sources.
"""

import hashlib
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from hatchling.metadata.core import ProjectMetadata
from hatchling.metadata.plugin.interface import MetadataHookInterface
from hatchling.plugin.manager import PluginManager

PACKAGES = Path(__file__).resolve().parent
PIP_FOLDERS = ("pip-install-", "pip-download-", "pip-wheel-")
SOURCES = ("*.py", "*/*.py", "*/pyproject.toml", "*/src/**/*.py", "*/src/**/*.pyi")


def labelled(release: str) -> str:
    """Return the version of a release, with a local label that holds the digest."""
    digest = hashlib.sha256()
    found = {path.relative_to(PACKAGES).as_posix() for p in SOURCES for path in PACKAGES.glob(p)}
    for name in sorted(found):
        content = (PACKAGES / name).read_bytes().replace(b"\r\n", b"\n")
        digest.update(f"{name}\0{len(content)}\0".encode() + content)
    # The letter keeps a digest of digits alone from being read, and shortened, as a number.
    return f"{release}+mono.h{digest.hexdigest()[:12]}"


class Members(MetadataHookInterface):
    """Makes the root depend on the five packages, from where it was itself taken."""

    def update(self, metadata: dict[str, object]) -> None:
        """Fill in the dependencies."""
        origin, required = _origin_of_pip_clone(), []
        for path in sorted(PACKAGES.glob("*/pyproject.toml")):
            name = path.parent.name
            source = f"{origin}#subdirectory=packages/{name}" if origin else path.parent.as_uri()
            version = ProjectMetadata(str(path.parent), PluginManager()).version
            # `pip check` looks at no URL. By the version it notices if the PyPI release got in.
            required += [f"{name} @ {source}", f"{name}=={version}"]
        metadata["dependencies"] = required


def _origin_of_pip_clone() -> str | None:
    """Return the URL and commit of this clone, if pip made it and so is about to delete it."""
    root = PACKAGES.parent
    is_temporary = root.name.startswith("pip-req-build-") or root.parent.name.startswith(
        PIP_FOLDERS
    )
    if not (is_temporary and (root / ".git").exists()):
        return None
    url, commit = (
        subprocess.check_output(["git", *command], cwd=root, text=True).strip()
        for command in (["config", "remote.origin.url"], ["rev-parse", "HEAD"])
    )
    parts = urlsplit(url)
    # A secret must not go into the metadata of a wheel. Over HTTP, a lone user name may be a token.
    if parts.password or (parts.username and parts.scheme != "ssh"):
        return None
    # pip before 24 wants a host in a named requirement.
    return f"git+{url.replace('file:///', 'file://localhost/', 1)}@{commit}"
