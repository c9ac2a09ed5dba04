"""Restates what the Rust of `pmd/c` exports in C, so that a compiler can compare it with enara.h.

`#[repr(C)]` gives the same fields the same layout, so matching names, types and order is enough.
"""

import re
from collections.abc import Iterator

FUNCTION = re.compile(r'extern "C" fn (enara_\w+)\((.*?)\) -> ([^{]+?) \{', re.DOTALL)
RECORD = re.compile(r"#\[repr\(C\)\]\n(?:pub\(crate\) )?(struct|union) (\w+) \{(.*?)\}", re.DOTALL)
CONSTANT = re.compile(r"const (ENARA_\w+): \w+ = (\w+);")
NAME_AND_TYPE = re.compile(r"(\w+): ([^,]+)")

# Each Rust type, and the C that it stands for. `{}` is the type inside it.
TYPES = [
    (r"Option<&Mac>", "const uint8_t *"),
    (r"Out<Mac>", "uint8_t *"),
    (r"Text", "const char *"),
    (r"Sockaddr", "const struct sockaddr *"),
    (r"(?:Out<|Handle<|Option<&mut )(.+)>|\*mut (.+)", "{} *"),
    (r"Option<&(.+)>|\*const (.+)", "const {} *"),
    (r"u(\d+)", "uint{}_t"),
    (r"i(\d+)", "int{}_t"),
    (r"usize", "size_t"),
    (r"c_(\w+)", "{}"),
    (r"(sockaddr\w*)", "struct {}"),
]


def _c_type(rust: str) -> str:
    if array := re.fullmatch(r"\[(\w+); (\d+)\]", rust):
        return f"{_c_type(array[1])}[{array[2]}]"
    for pattern, c in TYPES:
        if found := re.fullmatch(pattern, rust):
            inner = next((it for it in found.groups() if it), "")
            return c.format(inner if inner.startswith("sockaddr") else inner and _c_type(inner))
    return rust


def _lines(rust: str) -> Iterator[str]:
    yield "#include <enara.h>"
    yield "#define SAME(a, b) _Static_assert((a) == (b), #a)"
    for name, value in CONSTANT.findall(rust):
        yield f"SAME({name}, {value});"
    for name, parameters, result in FUNCTION.findall(rust):
        types = [_c_type(it.strip()) for _, it in NAME_AND_TYPE.findall(parameters)]
        yield f"{_c_type(result)} {name}({', '.join(types) or 'void'});"
    for kind, name, body in RECORD.findall(rust):
        fields = [(field, _c_type(it)) for field, it in NAME_AND_TYPE.findall(body)]
        twin = f"{kind} rust_{name}"
        yield f"{twin} {{ {' '.join(f'__typeof__({it}) {field};' for field, it in fields)} }};"
        yield f"SAME(sizeof({name}), sizeof({twin}));"
        for field, it in fields:
            yield f"SAME(offsetof({name}, {field}), offsetof({twin}, {field}));"
            declared = f"__typeof__((({name} *)0)->{field})"
            yield f"SAME(__builtin_types_compatible_p({declared}, {it}), 1);"


def as_c(rust: str) -> str:
    """A file that compiles only if the header agrees with each declaration in `rust`."""
    return "\n".join(_lines(rust))
