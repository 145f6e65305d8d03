"""Names that nothing in a model uses yet."""

from bnfold.onnx.model.scope import Scope


class Names:
    """Makes up tensor and node names that are unique in a model and its subgraphs."""

    def __init__(self, root: Scope) -> None:
        self._taken: set[str] = set()
        self._last: dict[str, int] = {}
        for scope in root.walk():
            self._taken.update(scope.given, scope.producers)
            self._taken.update(node.proto.name for node in scope.nodes)
            self._taken.update(value.name for value in scope.graph.value_info)

    def fresh(self, wanted: str) -> str:
        """`wanted` if it is free, or else the first free one of wanted_2, wanted_3 and so on."""
        name = wanted
        while name in self._taken:
            self._last[wanted] = self._last.get(wanted, 1) + 1
            name = f"{wanted}_{self._last[wanted]}"
        self._taken.add(name)
        return name
