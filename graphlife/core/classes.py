"""Lists subclasses, for code that searches the heap for instances by their exact class."""


def with_subclasses(*roots: type) -> list[type]:
    classes = list(roots)
    for known in classes:
        classes += known.__subclasses__()
    return classes
