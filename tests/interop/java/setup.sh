# Sourced by scripts/test-interop: installs ElasticJob, Spring 5, and Java 8 to run them on.
source tests/interop/elasticjob/setup.sh
ensure_jars tests/interop/java spring-5
if [ ! -x .interop/java-8/bin/java ] && ! micromamba create --quiet --yes \
  --prefix "$PWD/.interop/java-8" --override-channels --channel conda-forge openjdk=8; then
  echo "Cannot install Java 8 from conda-forge. The Java tests will compile for Java 8, and run on the java in PATH." >&2
fi
