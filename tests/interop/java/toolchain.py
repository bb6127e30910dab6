"""The compiler options and JVM for testing on Java 8."""

import subprocess
from pathlib import Path

from jobwatch_exporter.demo.server_process import find_program
from tests.support.helpers import ROOT
from tests.support.zookeeper import SMALL_JVM_OPTIONS

SOURCE_DIRECTORY = Path(__file__).parent
JAVA_8_PATH = ROOT / ".interop/java-8/bin/java"
JAVA_EXECUTABLE = find_program(JAVA_8_PATH, "java")
JVM_OPTIONS = ("-Xmx96m", *SMALL_JVM_OPTIONS)


def compile_java(output_directory, source_files, *options):
    compiler_command = [find_program("javac"), *(f"-J{option}" for option in SMALL_JVM_OPTIONS)]
    options = ("--release", "8", "-encoding", "UTF-8", "-proc:none", *options)
    subprocess.run([*compiler_command, *options, "-d", output_directory, *source_files], check=True)
