import subprocess
from pathlib import Path


def compile_library(output, source, *arguments):
    output.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror", f"-I{output.parent}"]
    subprocess.run(
        [*command, "-o", output, Path(__file__).with_name(source), *arguments], check=True
    )
