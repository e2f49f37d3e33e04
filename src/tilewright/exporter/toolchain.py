"""Compiles the C runtime and links a library, with the Zig wheel's tools and never the system's."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.backends.c import zig
from tilewright.errors import Error
from tilewright.runtime import coff, host


@dataclass(frozen=True)
class Toolchain:
    """It works in a folder of its own, so that no command holds a path of the user's."""

    triple: str
    name: str
    is_static: bool

    def __post_init__(self) -> None:
        zig.program("Exporting")
        if "android" in self.triple or zig.target(self.triple) == "aarch64-windows-gnu":
            raise Error(
                f"Cannot export for {self.triple}. Use Linux with glibc or musl, macOS, or Windows "
                "on x86-64."
            )

    @property
    def library(self) -> str:
        shared, static = {
            "linux": ("lib{}.so", "{}.o"),
            "windows": ("{}.dll", "{}.lib"),
            "macos": ("lib{}.dylib", "lib{}.a"),
        }[self._system]
        return (static if self.is_static else shared).format(self.name)

    @property
    def linked_file(self) -> str:
        """What a program is linked against. For a DLL, that is its import library."""
        return f"{self.name}.lib" if self._system == "windows" else self.library

    @property
    def example_command(self) -> str:
        if self._system == "windows":
            return f"cl example.c {self.linked_file} && example"
        beside = "'$ORIGIN'" if self._system == "linux" else "@loader_path"
        flags = "-lm -lpthread" if self.is_static else f"-Wl,-rpath,{beside}"
        return f"cc example.c {self.library} {flags} -o example && ./example"

    def build(self, folder: Path, objects: Sequence[bytes]) -> None:
        """From runtime.c and its headers, which are in `folder`."""
        names = [f"object{number}.o" for number in range(len(objects))]
        for name, code in zip(names, objects, strict=True):
            (folder / name).write_bytes(code)
        # In a file, since Windows limits the length of a command.
        (folder / "objects").write_text("\n".join(["runtime.o", *names]), encoding="ascii")
        is_dll = self._system == "windows" and not self.is_static
        flags = ["-fno-stack-protector", *["-DIS_DLL"] * is_dll]
        _run([*self._compiler, *flags, "-c", "runtime.c", "-o", "runtime.o"], folder)
        if is_dll:
            self._link_dll(folder, [(folder / "runtime.o").read_bytes(), *objects])
        elif not self.is_static:
            flags = ["-shared", "-s", *self._shared_flags(folder)]
            _run([*self._compiler, "@objects", *flags, "-o", self.library], folder)
        elif self._system == "linux":
            _run(["ld.lld", "-r", "@objects", "-o", self.library], folder)
        else:  # whose linkers cannot merge objects
            kind = "coff" if self._system == "windows" else "darwin"
            _run(["ar", f"--format={kind}", "rcs", self.library, "@objects"], folder)

    def _link_dll(self, folder: Path, objects: Sequence[bytes]) -> None:
        """Straight against Windows' own DLLs, since Zig takes minutes to build its C library."""
        imports = defaultdict(set)
        for symbol in (name.removeprefix("__imp_") for name in coff.Layout(objects).imports):
            imports[coff.library_of(symbol)].add(symbol)
        for library, symbols in imports.items():
            definition = "\n".join([f"LIBRARY {library}.dll", "EXPORTS", *sorted(symbols)])
            (folder / "imports.def").write_text(definition, encoding="ascii")
            _run(
                ["dlltool", "-m", "i386:x86-64", "-d", "imports.def", "-l", f"{library}.a"], folder
            )
        libraries = [f"{library}.a" for library in imports]
        flags = ["/dll", "/noentry", "/nodefaultlib", "/Brepro", f"/out:{self.library}"]
        _run(["lld-link", *flags, "@objects", *libraries], folder)

    def _shared_flags(self, folder: Path) -> list[str]:
        if self._system == "macos":
            return [f"-Wl,-install_name,@rpath/{self.library}"]
        words = ("create", "inputs", "outputs", "run", "destroy", "stream_*")
        public = (f"tw_{self.name}_{word};" for word in words)
        (folder / "public").write_text(f"{{ global: {' '.join(public)} local: *; }};", "ascii")
        return ["-Wl,--version-script=public", "-Wl,-z,defs", f"-Wl,-soname,{self.library}"]

    @property
    def _compiler(self) -> list[str]:
        return zig.compiler(self.triple)

    @property
    def _system(self) -> str:
        return host.system(self.triple)


def _run(arguments: Sequence[str], folder: Path) -> None:
    if errors := zig.run(arguments, folder):
        raise Error(
            f"Linking the library failed:{errors}\n"
            f"Check that {zig.cache_folder()} is writable and has room."
        )
