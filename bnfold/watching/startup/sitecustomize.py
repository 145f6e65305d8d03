"""Start the watcher, which looks for train/eval mistakes, once the program has imported torch.

`bnfold watch` runs the user's program with this folder on PYTHONPATH, so Python runs this file as
it starts. Each process leaves its findings for the command as JSON in BNFOLD_WATCH_FOLDER. The
program may start any other Python, so the file keeps to syntax that old versions read.
"""

import os
import sys

_HERE = os.path.dirname(__file__)


class _TorchFinder:
    """An import finder that only waits for torch, so that nothing is imported early."""

    is_searching = False  # our own search for torch asks this finder too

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
            loader = spec.loader

            def execute_and_watch(module: object) -> None:
                del loader.exec_module  # this uncovers the loader's own method again
                loader.exec_module(module)  # type: ignore[arg-type]
                sys.meta_path.remove(self)  # type: ignore[arg-type]
                _watch()

            loader.exec_module = execute_and_watch  # type: ignore[method-assign]
        return spec


def _watch() -> None:
    import json
    from importlib import import_module

    # Import the command's own bnfold, whatever the program's path holds.
    root = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
    sys.path.insert(0, root)
    try:
        try:
            import_module("bnfold")
        finally:
            sys.path.remove(root)
        import_module("bnfold.watching.sessions").watch_process(_FOLDER)
    except Exception as error:
        # Leave the error where the findings would go. The command reads only .json files, so the
        # rename keeps it from reading half a file.
        if os.path.isdir(_FOLDER):
            problem = f"cannot be watched ({error!r}); check that bnfold supports this version"
            with open(os.path.join(_FOLDER, str(os.getpid())), "w") as file:
                json.dump({"certain": [], "likely": [], "errors": {"torch": problem}}, file)
            os.replace(file.name, file.name + ".json")


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
_FOLDER = os.environ.get("BNFOLD_WATCH_FOLDER", "")
# Watch only the command's own Python environment. Another one may not be able to run bnfold.
if _FOLDER and os.environ.get("BNFOLD_WATCH_PREFIX") == sys.prefix:
    sys.meta_path.insert(0, _TorchFinder())  # type: ignore[arg-type]
# Hand over to the sitecustomize that this one hides. If there is none, Python ignores the error.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
