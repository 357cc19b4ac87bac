"""What in a template's source shows that a model has a certain style."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Signs:
    """Called with a source, says whether it has all of `every`, one of `either`, and none of `never`."""

    every: tuple[str, ...] = ()
    either: tuple[str, ...] = ("",)
    never: tuple[str, ...] = ()

    def __call__(self, source: str) -> bool:
        found = source.__contains__
        return all(map(found, self.every)) and any(map(found, self.either)) and not any(map(found, self.never))


def has(*texts: str, without: tuple[str, ...] = ()) -> Signs:
    return Signs(every=texts, never=without)


def has_either(*texts: str) -> Signs:
    return Signs(either=texts)
