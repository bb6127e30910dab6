import java.util.Date;
import org.springframework.data.redis.connection.RedisStandaloneConfiguration;
import org.springframework.data.redis.connection.jedis.JedisConnectionFactory;
import org.springframework.data.redis.core.RedisTemplate;
import org.springframework.data.redis.serializer.Jackson2JsonRedisSerializer;
import org.springframework.data.redis.serializer.RedisSerializer;

/** Writes its argument, in epoch milliseconds, to the plain start key with each common RedisTemplate serializer. */
public class Templates {
    public static void main(String[] arguments) {
        long startMillis = Long.parseLong(arguments[0]);
        writePlainKeys("generic", RedisSerializer.json(), startMillis);
        writePlainKeys("plain", new Jackson2JsonRedisSerializer<>(Object.class), startMillis);
        writePlainKeys("jdk", RedisSerializer.java(), startMillis);
        System.exit(0); // the connection pools' threads would keep the JVM running
    }

    static JedisConnectionFactory createConnectionFactory() {
        JedisConnectionFactory factory =
            new JedisConnectionFactory(new RedisStandaloneConfiguration("127.0.0.1", Integer.getInteger("redis.port")));
        factory.afterPropertiesSet();
        return factory;
    }

    private static void writePlainKeys(String job, RedisSerializer<?> serializer, long startMillis) {
        RedisTemplate<String, Object> template = new RedisTemplate<>();
        template.setConnectionFactory(createConnectionFactory());
        template.setKeySerializer(RedisSerializer.string());
        template.setValueSerializer(serializer);
        template.afterPropertiesSet();
        for (Object value : new Object[] {startMillis, Long.toString(startMillis), new Date(startMillis)}) {
            String suffix = job + ":" + value.getClass().getSimpleName();
            template.opsForValue().set("JobDownException:" + suffix, value);
            template.opsForValue().set("JobDurationMillis:" + suffix, 1500L);
        }
    }
}
