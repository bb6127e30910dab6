// Reads lines with four tab-separated fields: zone, epoch seconds, count and expression.
// Prints the next fire times of each as a JSON list, or null if the expression is rejected.
// The argument names the library: robfig or supercronic.
package main

import (
	"bufio"
	"encoding/json"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/aptible/supercronic/cronexpr"
	"github.com/robfig/cron/v3"
)

func parseSchedule(zone, expression string) (cron.Schedule, error) {
	if os.Args[1] == "supercronic" {
		return cronexpr.ParseStrict(expression)
	}
	// The CronJob controller passes timeZone to the parser in this way.
	if !strings.Contains(expression, "TZ") {
		expression = "TZ=" + zone + " " + expression
	}
	return cron.ParseStandard(expression)
}

func getFireTimes(zone, epoch, count, expression string) []int64 {
	defer func() { recover() }() // cronexpr panics for a field that matches nothing
	schedule, err := parseSchedule(zone, expression)
	if err != nil {
		return nil
	}
	seconds, _ := strconv.ParseInt(epoch, 10, 64)
	maxCount, _ := strconv.Atoi(count)
	times := []int64{}
	location, _ := time.LoadLocation(zone)
	next := schedule.Next(time.Unix(seconds, 0).In(location))
	for ; !next.IsZero() && len(times) < maxCount; next = schedule.Next(next) {
		times = append(times, next.Unix())
	}
	return times
}

func main() {
	encoder := json.NewEncoder(os.Stdout)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		fields := strings.Split(lines.Text(), "\t")
		encoder.Encode(getFireTimes(fields[0], fields[1], fields[2], fields[3]))
	}
}
