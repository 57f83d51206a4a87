"""The arguments of a call that control its schema."""

from dataclasses import dataclass, field

from duckrt.schema.references import QualifiedName, parse_link, parse_reference, split_negation


@dataclass(frozen=True)
class SchemaOptions:
    keys: tuple[str, ...] = ()
    links: tuple[str, ...] = ()
    times: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    tables: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    available_at: tuple[str, ...] = ()
    infer: bool = True
    # The names of the options that came from SET VARIABLE. Their entries are ignored where they do not apply.
    defaults: frozenset[str] = field(default_factory=frozenset)

    def list_referenced_tables(self) -> list[QualifiedName]:
        """Return the distinct table names in `keys`, `times`, `versions` and `links`."""
        references = []
        for argument, entries in (("keys", self.keys), ("times", self.times), ("versions", self.versions)):
            for _, text in map(split_negation, entries):
                references.append(parse_reference(text, argument))
        for _, text in map(split_negation, self.links):
            references += [reference for reference in parse_link(text) if reference]
        return list(dict.fromkeys(reference.table for reference in references))
