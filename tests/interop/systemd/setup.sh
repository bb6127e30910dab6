ensure_programs '/lib/systemd/systemd=systemd' unshare=util-linux
