ensure_programs cron=cron '/usr/lib/*/faketime/libfaketime.so.1=libfaketime' unshare=util-linux
