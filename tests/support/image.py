"""Follows the Dockerfile with no engine, in a folder that stands for the container's root."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.product import Product

ROOT = Path(__file__).parents[2]
_IMAGES_PATHS = re.compile(r"(?<![\w/])/(?=opt/|build\b|data\b|shared\b|settings\b)")


def instructions():
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    return [line.split(" ", 1) for line in lines if line and not line.startswith("#")]


def values_of(instruction):
    return [value for name, value in instructions() if name == instruction]


class Image:
    """With `real_pip`, the build's RUN steps run as written, and fetch every dependency.

    Otherwise a wheel is built from the copied files, and uses this environment's libraries.
    """

    def __init__(self, folder, real_pip=False):
        self.folder, self.environment = folder, dict(os.environ)
        allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)
        for name, value in instructions():
            words = shlex.split(self.placed(value))
            if name == "WORKDIR":
                here = Path(words[0])
                here.mkdir(parents=True, exist_ok=True)
            elif name == "COPY" and not value.startswith("--from"):
                for source in words[:-1]:
                    assert source in allowed, f".dockerignore leaves {source} out"
                    self._copy(ROOT / source, here / words[-1])
            elif name == "RUN" and words[0] == "install":
                for made in words[words.index("-o") + 2 :]:
                    Path(made).mkdir(0o700, exist_ok=True)
            elif name == "RUN" and real_pip and words[0] != "useradd":
                subprocess.run(self.placed(value), shell=True, cwd=here, check=True)
            elif name == "RUN" and words[0].endswith("/pip"):
                self._install_wheel(here, Path(words[0]).parent)
            elif name == "ENV":
                variable, _, text = words[0].partition("=")
                self.environment[variable] = text.replace("$PATH", os.environ["PATH"])

    def placed(self, text):
        return _IMAGES_PATHS.sub(f"{self.folder}/", text)

    def command(self, instruction):
        (value,) = values_of(instruction)
        return json.loads(self.placed(value[value.index("[") :]))

    def container(self, **variables):
        """A product whose command is the entry point."""
        variables = self.environment | {name: self.placed(v) for name, v in variables.items()}
        product = Product(Path(variables["TOKENBOOK_HOME"]), self.command("ENTRYPOINT"))
        product.environment = variables
        product.home.mkdir(exist_ok=True)
        return product

    @staticmethod
    def _copy(source, target):
        if source.is_dir():
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)

    def _install_wheel(self, project, programs):
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel"]
        subprocess.run(build, cwd=project, check=True, capture_output=True)
        with zipfile.ZipFile(next(project.glob("dist/*.whl"))) as wheel:
            wheel.extractall(programs.parent / "lib")
        self.environment["PYTHONPATH"] = str(programs.parent / "lib")
        programs.mkdir()
        for name, more in (("python", ""), ("tokenbook", "-m tokenbook")):
            (programs / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {more} "$@"\n')
            (programs / name).chmod(0o755)
