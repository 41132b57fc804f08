"""The part of a config that names a classifier's classes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from fusile.models.configs import Config, Count
from fusile.nn.errors import bad_value


class Labelled(Config):
    """`id2label[i]` is the name of class i, if the classes have names."""

    num_labels: Count = 2
    id2label: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.id2label is not None and len(self.id2label) != self.num_labels:
            raise bad_value(f"`id2label` names {len(self.id2label)} classes, but `num_labels` is {self.num_labels}.")

    @classmethod
    def _from_options(cls, options: dict[str, Any]) -> Self:
        if isinstance(names := options.get("id2label"), Mapping):
            names = {str(number): str(name) for number, name in names.items()}
            if missing := next((number for number in map(str, range(len(names))) if number not in names), None):
                raise bad_value(f"`id2label` names {len(names)} classes, but not the class {missing}.")
            options["id2label"] = [names[str(number)] for number in range(len(names))]
            options.setdefault("num_labels", len(names))
            # Early versions of transformers wrote these two names, however many classes there were.
            if options["id2label"] == ["LABEL_0", "LABEL_1"] and options["num_labels"] != 2:
                del options["id2label"]
        return super()._from_options(options)

    def _to_options(self) -> dict[str, Any]:
        options = super()._to_options()
        if (names := options.pop("id2label")) is not None:
            options |= {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
        return options
