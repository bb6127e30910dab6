import java.io.IOException;
import java.io.UncheckedIOException;
import java.lang.reflect.Field;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.function.Consumer;

/**
 * The test jobs, shared by both ElasticJob versions. Only the job kind "reports" pings jobwatch.
 * A test injects a fault by creating a file with the fault's name in faultDirectory.
 */
final class Scenarios {
    static final String CRON = "0/5 * * * * ?";
    static final String JOB_KINDS = "quick steady stops overruns hangs throws reports misfires"
        + " disabled half-disabled unmonitored fails-over";
    static final int SESSION_TIMEOUT_MILLIS = 6000;

    static final class JobSpec {
        final String jobName;
        final int shardCount;
        String shardParameters = "";
        boolean failover, disabled, monitorExecution = true;

        JobSpec(String jobName, int shardCount) {
            this.jobName = jobName;
            this.shardCount = shardCount;
        }
    }

    static String zookeeperAddress, namespace, jvmName, pingUrl;
    static Path faultDirectory;

    /** Parses the arguments, and sets the IP address that identifies this JVM. Nothing connects to that address. */
    static void configure(String[] arguments, Class<?> ipUtils) throws Exception {
        zookeeperAddress = arguments[0];
        namespace = arguments[1];
        jvmName = arguments[2];
        faultDirectory = Path.of(arguments[3]);
        pingUrl = arguments[4];
        for (Field field : ipUtils.getDeclaredFields()) {
            if (field.getName().startsWith("cached")) {
                field.setAccessible(true);
                field.set(null, arguments[5]);
            }
        }
    }

    static void runJobs(Consumer<JobSpec> scheduleJob, Consumer<String> pauseJob) {
        for (String kind : JOB_KINDS.split(" ")) {
            JobSpec job = new JobSpec(namespace + "-" + kind, kind.equals("hangs") ? 4 : 2);
            job.shardParameters = kind.equals("steady") ? "0=Beijing,1=Shanghai" : "";
            job.failover = kind.equals("fails-over");
            job.disabled = kind.equals("disabled");
            job.monitorExecution = !kind.equals("unmonitored");
            scheduleJob.accept(job);
        }
        System.out.println("ready");
        while (!isFaultEnabled("stop-" + jvmName)) sleep(100);
        pauseJob.accept(namespace + "-stops");
        while (true) sleep(1000);
    }

    static void executeShard(String jobName, int shard) {
        // Read the fault before logging the run, because the test disables it as soon as it sees the log line.
        int overrunMillis = isFaultEnabled("overrun") ? 7000 : 0;
        System.out.println("run " + jobName + " " + shard + " " + System.currentTimeMillis());
        switch (jobName.substring(namespace.length() + 1)) {
            case "steady" -> sleep(1000);
            case "overruns" -> sleep(shard == 0 ? overrunMillis : 0);
            case "misfires" -> sleep(overrunMillis);
            case "hangs" -> {
                while (shard == 0 && isFaultEnabled("hang")) sleep(100);
            }
            case "fails-over" -> {
                while (isFaultEnabled("hold-" + jvmName)) sleep(100);
            }
            case "reports" -> sendPing(jobName + (shard == 0 ? "/fail" : "") + "?shard=" + shard);
            case "throws" -> throw new IllegalStateException("injected failure");
        }
    }

    private static void sendPing(String path) {
        try {
            URI.create(pingUrl + "/" + path).toURL().openStream().close();
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    private static boolean isFaultEnabled(String fault) {
        return Files.exists(faultDirectory.resolve(fault));
    }

    private static void sleep(long millis) {
        try {
            Thread.sleep(millis);
        } catch (InterruptedException error) {
            throw new IllegalStateException(error);
        }
    }
}
