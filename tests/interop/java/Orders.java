import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.sql.SQLException;
import java.util.concurrent.locks.LockSupport;

/** The application code that the examples in docs/java.md call. Tests control it by creating flag files. */
final class Orders {
    static void sync(int shard) {
        if (shard == 1) throw new IllegalStateException(new SQLException());
    }

    static void writeReport() throws IOException {
        if (hasFlagFile("fail")) throw new IOException();
        if (!hasFlagFile("block")) return;
        System.out.println("blocked");
        while (hasFlagFile("block")) LockSupport.parkNanos(20_000_000);
    }

    private static boolean hasFlagFile(String name) {
        return Files.exists(Paths.get(System.getProperty("flag.directory"), name));
    }
}
