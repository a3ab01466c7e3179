"""`make references` runs this. With --check, it changes nothing and fails if a page is stale."""

import sys

from tools import ROOT
from tools.references import cli, grpc, python

_NOTE = "<!-- Generated from the source by `make references`. -->"


def main() -> None:
    for name, render in {"cli": cli.page, "python": python.page, "grpc": grpc.page}.items():
        path, text = ROOT / f"docs/reference/{name}.md", "\n\n".join([_NOTE, *filter(None, render())]) + "\n"
        if sys.argv[1:] != ["--check"]:
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            sys.exit(f"{path.relative_to(ROOT)} is stale: run 'make references'.")


if __name__ == "__main__":
    main()
