# Sourced by scripts/test-interop: installs the cron libraries of Kubernetes, supercronic and Spring.
ensure_programs go=golang-go javac=default-jdk-headless
(cd tests/interop/dialects/go && go build -buildvcs=false -o "$OLDPWD/.interop/go-dialects" .)
ensure_jars tests/interop/dialects spring
