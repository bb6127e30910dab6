import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.scheduling.annotation.EnableScheduling;
import org.springframework.scheduling.concurrent.ThreadPoolTaskScheduler;

/** A Spring application that waits for its running jobs when it shuts down. */
@EnableScheduling
public class Application {
    @Bean
    public ThreadPoolTaskScheduler taskScheduler() {
        ThreadPoolTaskScheduler scheduler = new ThreadPoolTaskScheduler() {
            @Override
            public void shutdown() {
                System.out.println("stopping");
                super.shutdown();
            }
        };
        scheduler.setWaitForTasksToCompleteOnShutdown(true);
        scheduler.setAwaitTerminationSeconds(60);
        return scheduler;
    }

    public static void main(String[] arguments) {
        new AnnotationConfigApplicationContext(Application.class, Reports.class).registerShutdownHook();
    }
}
