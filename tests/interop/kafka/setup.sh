# Sourced by scripts/test-interop.
ensure_programs java=default-jre-headless
ensure_jars tests/interop/kafka kafka
