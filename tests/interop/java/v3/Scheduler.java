import org.apache.shardingsphere.elasticjob.api.JobConfiguration;
import org.apache.shardingsphere.elasticjob.lite.api.bootstrap.impl.ScheduleJobBootstrap;
import org.apache.shardingsphere.elasticjob.reg.zookeeper.ZookeeperConfiguration;
import org.apache.shardingsphere.elasticjob.reg.zookeeper.ZookeeperRegistryCenter;

/** Runs the example jobs of docs/java.md on ElasticJob 3, in the namespace v3. */
public class Scheduler {
    public static void main(String[] arguments) {
        ZookeeperRegistryCenter registry = new ZookeeperRegistryCenter(new ZookeeperConfiguration(arguments[0], "v3"));
        registry.init();
        new ScheduleJobBootstrap(registry, new OrderSync(), buildJobConfig("v3-sync", 2)).schedule();
        new ScheduleJobBootstrap(registry, new OrderImport(), buildJobConfig("v3-import", 4)).schedule();
        JobConfiguration streamingConfig = buildJobConfig("v3-stream", 2);
        streamingConfig.getProps().setProperty("streaming.process", "true");
        new ScheduleJobBootstrap(registry, new OrderImport(), streamingConfig).schedule();
        StringRedisTemplate template = new StringRedisTemplate(Templates.createConnectionFactory());
        new ScheduleJobBootstrap(registry, new StockSync(template), buildJobConfig("v3-stock", 2)).schedule();
    }

    private static JobConfiguration buildJobConfig(String name, int shardCount) {
        return JobConfiguration.newBuilder(name, shardCount)
            .cron("* * * * * ?")
            .shardingItemParameters("0=Beijing")
            .build();
    }
}
