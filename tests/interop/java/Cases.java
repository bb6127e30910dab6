import java.io.IOException;
import java.security.cert.X509Certificate;
import java.sql.SQLException;
import java.util.concurrent.*;
import javax.net.ssl.*;
import jobwatch.Jobwatch;

/**
 * Calls the static methods that the arguments name, in order. Each argument is a method name, optionally followed by a
 * space and one string parameter.
 */
public class Cases {
    public static void main(String[] arguments) throws Throwable {
        for (String argument : arguments) {
            String[] tokens = argument.split(" ", 2);
            Object[] parameters = java.util.Arrays.copyOfRange(tokens, 1, tokens.length);
            Class<?>[] parameterTypes = parameters.length == 0 ? new Class<?>[0] : new Class<?>[] {String.class};
            Cases.class.getMethod(tokens[0], parameterTypes).invoke(null, parameters);
        }
    }

    /** Blocks until the test writes to stdin or closes it. */
    public static void waitForInput() throws IOException {
        System.out.println("waiting");
        System.in.read();
    }

    public static void runSuccessfulJob(String job) {
        Jobwatch.run(job, () -> {});
    }

    public static void runBlockingJob(String job) throws IOException {
        Jobwatch.run(job, Cases::waitForInput);
    }

    public static void runTimedJob() throws InterruptedException {
        System.out.println(System.currentTimeMillis());
        Jobwatch.run("job", () -> Thread.sleep(200));
        System.out.println(System.currentTimeMillis());
    }

    public static void runFailingJob() {
        IOException thrown = new IOException("a secret", new SQLException());
        try {
            Jobwatch.run("job", () -> { throw thrown; });
        } catch (IOException caught) {
            System.out.println(caught == thrown);
        }
    }

    public static void watchFutures() throws Exception {
        ExecutorService pool = Executors.newCachedThreadPool();
        Jobwatch.watch("future", "stage", new CompletableFuture<>()).complete(1);
        Jobwatch.watch("future", "failed-stage", CompletableFuture.runAsync(() -> "".charAt(1), pool));
        Jobwatch.watch("future", "cancelled", new FutureTask<>(() -> 1)).cancel(true);
        Jobwatch.watch("future", "failed", pool.submit(() -> { throw new SQLException(); }));
        Jobwatch.watch("future", "plain", pool.submit(() -> 1));
        Jobwatch.watch("future", "open", new FutureTask<>(() -> 1));
        pool.shutdown();
    }

    public static void completeFutureAndExit() {
        Jobwatch.watch("job", new FutureTask<>(() -> 1)).run();
        System.exit(3);
    }

    public static void passUnusualArguments() {
        String oversizedName = new String(new char[11 << 20]).replace('\0', 'x');
        for (String name : new String[] {null, "", "a{b", "\0\n\ud800", oversizedName}) {
            Jobwatch.run(name, name, () -> {});
        }
        Jobwatch.watch("future", "plain", null);
        Thread.currentThread().interrupt();
        Jobwatch.Run run = Jobwatch.start(" odd ", "\"北京\"\\😀");
        run.finish(null);
        run.finish(new IOException());
        System.out.println(Thread.interrupted());
    }

    public static void runMillionJobs() {
        Jobwatch.start("future", "open");
        for (int i = 0; i < 1_000_000; i++) runSuccessfulJob("job");
    }

    /** Opens a run for each of {@code shardCount} shards, and then finishes them all. */
    public static void runBurst(String shardCount) {
        Jobwatch.Run[] runs = new Jobwatch.Run[Integer.parseInt(shardCount)];
        for (int i = 0; i < runs.length; i++) runs[i] = Jobwatch.start("burst", String.valueOf(i));
        for (Jobwatch.Run run : runs) run.finish(null);
    }

    public static void exhaustHeap() {
        try {
            Jobwatch.run("job", () -> {
                java.util.List<long[]> allocations = new java.util.LinkedList<>();
                while (true) allocations.add(new long[1000]);
            });
        } catch (OutOfMemoryError expected) {
            runSuccessfulJob("job");
        }
    }

    public static void reportTo(String url) {
        Jobwatch.reportTo(url);
    }

    public static void awaitReporterThreadExit() throws InterruptedException {
        while (Thread.getAllStackTraces().keySet().stream().anyMatch(t -> t.getName().equals("jobwatch"))) {
            Thread.sleep(20);
        }
    }

    public static void installTrustAllDefaults() throws Exception {
        SSLContext context = SSLContext.getInstance("TLS");
        context.init(null, new TrustManager[] {new X509TrustManager() {
            public void checkClientTrusted(X509Certificate[] chain, String authType) {}
            public void checkServerTrusted(X509Certificate[] chain, String authType) {}
            public X509Certificate[] getAcceptedIssuers() { return new X509Certificate[0]; }
        }}, null);
        SSLContext.setDefault(context);
        HttpsURLConnection.setDefaultSSLSocketFactory(context.getSocketFactory());
        HttpsURLConnection.setDefaultHostnameVerifier((host, session) -> true);
    }
}
