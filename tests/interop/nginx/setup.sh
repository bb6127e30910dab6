ensure_programs nginx=nginx-light
