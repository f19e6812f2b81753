"""Finding instances by their exact class."""


def with_subclasses(*roots: type) -> list[type]:
    classes = list(roots)
    for known in classes:
        classes += known.__subclasses__()
    return classes
