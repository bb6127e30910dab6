import com.dangdang.ddframe.job.config.JobCoreConfiguration;
import com.dangdang.ddframe.job.config.JobTypeConfiguration;
import com.dangdang.ddframe.job.config.dataflow.DataflowJobConfiguration;
import com.dangdang.ddframe.job.config.simple.SimpleJobConfiguration;
import com.dangdang.ddframe.job.lite.api.JobScheduler;
import com.dangdang.ddframe.job.lite.config.LiteJobConfiguration;
import com.dangdang.ddframe.job.reg.zookeeper.ZookeeperConfiguration;
import com.dangdang.ddframe.job.reg.zookeeper.ZookeeperRegistryCenter;

/** Runs the example jobs of docs/java.md on ElasticJob 2, in the namespace v2. */
public class Scheduler {
    public static void main(String[] arguments) {
        ZookeeperRegistryCenter registry = new ZookeeperRegistryCenter(new ZookeeperConfiguration(arguments[0], "v2"));
        registry.init();
        for (JobTypeConfiguration jobConfig : new JobTypeConfiguration[] {
            new SimpleJobConfiguration(buildCoreConfig("v2-sync", 2), "OrderSync"),
            new DataflowJobConfiguration(buildCoreConfig("v2-import", 4), "OrderImport", false),
        }) {
            new JobScheduler(registry, LiteJobConfiguration.newBuilder(jobConfig).build()).init();
        }
    }

    private static JobCoreConfiguration buildCoreConfig(String name, int shardCount) {
        return JobCoreConfiguration.newBuilder(name, "* * * * * ?", shardCount)
            .shardingItemParameters("0=Beijing")
            .build();
    }
}
