"""Python runs this as it starts, since `bnfold watch` puts this folder on PYTHONPATH. It waits for `import torch`.

The program may start any other Python, so this file keeps to syntax that old ones read.
"""

import os
import sys


class _AfterTorch:
    """An import finder that starts the watcher once torch has loaded, and so imports nothing early."""

    def __init__(self, folder: str, package: str) -> None:
        self.folder, self.package, self.is_searching = folder, package, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch" or self.is_searching:
            return None
        from importlib.util import find_spec

        self.is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            loader, execute = spec.loader, spec.loader.exec_module

            def execute_and_watch(module: object) -> None:
                del loader.exec_module
                execute(module)  # type: ignore[arg-type]
                self.watch()

            loader.exec_module = execute_and_watch  # type: ignore[method-assign]
        return spec

    def watch(self) -> None:
        from importlib import import_module
        from importlib.util import module_from_spec, spec_from_file_location
        from pathlib import Path

        sys.meta_path[:] = [finder for finder in sys.meta_path if id(finder) != id(self)]
        try:
            if (
                "bnfold" not in sys.modules
            ):  # take the command's own, whatever the program's path holds
                spec = spec_from_file_location("bnfold", os.path.join(self.package, "__init__.py"))
                assert spec is not None and spec.loader is not None
                sys.modules["bnfold"] = module_from_spec(spec)
                spec.loader.exec_module(sys.modules["bnfold"])
            import_module("bnfold.torch.mode_checks.watcher").install(Path(self.folder))
        except Exception as error:
            if os.path.isdir(self.folder):
                Path(self.folder, "cannot-start").write_text(repr(error), "utf-8")


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if "BNFOLD_WATCH_FOLDER" in os.environ and os.environ.get("BNFOLD_WATCH_PREFIX") == sys.prefix:
        finder = _AfterTorch(
            os.environ["BNFOLD_WATCH_FOLDER"], os.path.dirname(os.path.dirname(here))
        )
        sys.meta_path.insert(0, finder)  # type: ignore[arg-type]
    # Hand over to the sitecustomize that this one hides. If there is none, Python expects the ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


_start()
