import org.apache.shardingsphere.elasticjob.api.JobConfiguration;
import org.apache.shardingsphere.elasticjob.api.ShardingContext;
import org.apache.shardingsphere.elasticjob.infra.env.IpUtils;
import org.apache.shardingsphere.elasticjob.lite.api.bootstrap.impl.ScheduleJobBootstrap;
import org.apache.shardingsphere.elasticjob.lite.internal.schedule.JobRegistry;
import org.apache.shardingsphere.elasticjob.reg.zookeeper.ZookeeperConfiguration;
import org.apache.shardingsphere.elasticjob.reg.zookeeper.ZookeeperRegistryCenter;
import org.apache.shardingsphere.elasticjob.simple.job.SimpleJob;

/** Runs the scenarios on ElasticJob 3. */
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
            job -> new ScheduleJobBootstrap(registry, new Main(),
                JobConfiguration.newBuilder(job.jobName, job.shardCount).cron(Scenarios.CRON)
                    .shardingItemParameters(job.shardParameters).failover(job.failover)
                    .disabled(job.disabled).monitorExecution(job.monitorExecution).build()).schedule(),
            name -> JobRegistry.getInstance().getJobScheduleController(name).pauseJob());
    }
}
