import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Instant;
import java.time.ZoneId;
import java.time.ZonedDateTime;
import java.util.ArrayList;
import java.util.List;
import org.springframework.scheduling.support.CronExpression;

/** Prints Spring's fire times, with the same input and output formats as robfig/main.go. */
public class SpringFireTimes {
  static List<Long> getFireTimes(String zone, String epoch, String count, String text) {
    CronExpression expression;
    try {
      expression = CronExpression.parse(text);
    } catch (IllegalArgumentException exception) {
      return null;
    }
    List<Long> times = new ArrayList<>();
    ZonedDateTime next = Instant.ofEpochSecond(Long.parseLong(epoch)).atZone(ZoneId.of(zone));
    while (times.size() < Integer.parseInt(count) && (next = expression.next(next)) != null) {
      times.add(next.toEpochSecond());
    }
    return times;
  }

  public static void main(String[] arguments) {
    new BufferedReader(new InputStreamReader(System.in))
        .lines()
        .map(line -> line.split("\t"))
        .map(fields -> getFireTimes(fields[0], fields[1], fields[2], fields[3]))
        .forEach(System.out::println);
  }
}
