import com.dangdang.ddframe.job.api.ShardingContext;
import com.dangdang.ddframe.job.api.simple.SimpleJob;
import com.dangdang.ddframe.job.config.JobCoreConfiguration;
import com.dangdang.ddframe.job.config.simple.SimpleJobConfiguration;
import com.dangdang.ddframe.job.lite.api.JobScheduler;
import com.dangdang.ddframe.job.lite.config.LiteJobConfiguration;
import com.dangdang.ddframe.job.lite.internal.schedule.JobRegistry;
import com.dangdang.ddframe.job.reg.zookeeper.ZookeeperConfiguration;
import com.dangdang.ddframe.job.reg.zookeeper.ZookeeperRegistryCenter;
import com.dangdang.ddframe.job.util.env.IpUtils;

/** Runs the scenarios on ElasticJob 2. */
public class Main implements SimpleJob {
    @Override
    public void execute(ShardingContext context) {
        Scenarios.executeShard(context.getJobName(), context.getShardingItem());
    }

    public static void main(String[] arguments) throws Exception {
        Scenarios.configure(arguments, IpUtils.class);
        var zookeeperConfig = new ZookeeperConfiguration(Scenarios.zookeeperAddress, Scenarios.namespace);
        zookeeperConfig.setSessionTimeoutMilliseconds(Scenarios.SESSION_TIMEOUT_MILLIS);
        zookeeperConfig.setMaxRetries(10);
        ZookeeperRegistryCenter registry = new ZookeeperRegistryCenter(zookeeperConfig);
        registry.init();
        Scenarios.runJobs(
            job -> {
                var coreConfig = JobCoreConfiguration.newBuilder(job.jobName, Scenarios.CRON, job.shardCount)
                    .shardingItemParameters(job.shardParameters).failover(job.failover).build();
                new JobScheduler(registry,
                    LiteJobConfiguration.newBuilder(new SimpleJobConfiguration(coreConfig, "Main"))
                        .disabled(job.disabled).monitorExecution(job.monitorExecution).build()).init();
            },
            name -> JobRegistry.getInstance().getJobScheduleController(name).pauseJob());
    }
}
