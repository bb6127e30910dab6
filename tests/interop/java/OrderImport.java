import java.util.Collections;
import java.util.NoSuchElementException;

/** Shard 0 fetches nothing, 1 processes for 200 ms, 2 throws in process, and 3 throws in fetch. */
public class OrderImport extends WatchedDataflowJob<String> {
    @Override
    protected List<String> fetch(ShardingContext context) {
        if (context.getShardingItem() == 3) throw new NoSuchElementException();
        return Collections.nCopies(context.getShardingItem(), "order");
    }

    @Override
    protected void process(ShardingContext context, List<String> orders) {
        if (context.getShardingItem() == 2) throw new ArithmeticException();
        try {
            Thread.sleep(200);
        } catch (InterruptedException error) {
            throw new IllegalStateException(error);
        }
    }
}
