# Sourced by scripts/test-interop, from the repository root.
# Installs the Kubernetes control plane, kubectl and helm into .interop/kubernetes/run.

ensure_kubernetes() {
  local install_directory=$PWD/.interop/kubernetes emulator_command=() program
  local packages=(kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm)
  ensure_programs etcd=etcd-server
  if [ "$(uname -m)" != x86_64 ]; then
    # Only the x86-64 builds are reliably available, so other architectures emulate them.
    local libc_directory=/usr/x86_64-linux-gnu
    ensure_programs qemu-x86_64-static=qemu-user-static "$libc_directory/lib/libc.so.6=libc6-amd64-cross"
    emulator_command=(qemu-x86_64-static -L "$libc_directory" -E "LD_LIBRARY_PATH=$libc_directory/lib")
  fi

  local expected_stamp="$install_directory ${emulator_command[*]} ${packages[*]}"
  [ "$(cat "$install_directory/installed" 2>/dev/null)" != "$expected_stamp" ] || return 0
  if ! command -v micromamba >/dev/null; then
    echo "micromamba is not on PATH. The Kubernetes tests need it to install their programs from conda-forge." >&2
    return 1
  fi
  echo "Installing Kubernetes into $install_directory"
  rm -rf "$install_directory"
  # micromamba cannot detect the glibc version when it solves for another platform.
  CONDA_OVERRIDE_GLIBC=2.36 micromamba create --yes --quiet --platform linux-64 \
    --prefix "$install_directory" --override-channels --channel conda-forge "${packages[@]}"
  mkdir "$install_directory/run"
  for program in kube-apiserver kube-controller-manager kubectl helm; do
    printf '#!/usr/bin/env bash\nexec %s "$@"\n' \
      "$(printf '%q ' "${emulator_command[@]}" "$install_directory/bin/$program")" >"$install_directory/run/$program"
    chmod +x "$install_directory/run/$program"
  done
  echo "$expected_stamp" >"$install_directory/installed"
}

ensure_kubernetes
