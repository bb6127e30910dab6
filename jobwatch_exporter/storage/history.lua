-- Functions that add runs to a shard's history, in the format that docs/storage.md describes.
-- The history is in Redis strings, so that a reporter needs no ACL permission for other data types. Its keys are not
-- declared in KEYS, so that an ACL that denies one of them does not reject the whole script.
-- A finish rewrites only the string of the latest runs. Those are copied in batches to a second string, the archive.
-- Lua copies and hashes every string that it creates, so the lists are passed around as a text and an offset.
local ARCHIVE_BATCH_SIZE = 10
-- With its header, each of the two strings fits jemalloc's size class of 3,584 bytes.
local MAX_HISTORY_BYTES, MAX_FAILURE_BYTES, MAX_ARCHIVE_BYTES = 3500, 1000, 3540
local OUTCOME_CODES = {success = 's', failure = 'f', killed = 'k', retry = 'r', unknown = 'u', skipped = 'n'}

local function get_outcome_code(fields)
  if fields.is_lease_expired then return 'e' end
  -- `k` with no cause is read as an expired lease, which is how releases up to 0.2.0 write one.
  if fields.event == 'killed' and not (fields.signal or fields.error) then return 't' end
  return OUTCOME_CODES[fields.event]
end

-- Return the number of successes with a duration among the latest runs, and the longest of those durations.
local function measure_successes(record_key)
  local count, longest_duration = 0, 0
  for duration in string.gmatch(redis.pcall('MGET', record_key .. ':history')[1] or '', '\n%d+,(%d+),s ') do
    count, longest_duration = count + 1, math.max(longest_duration, tonumber(duration))
  end
  return count, longest_duration
end

-- Return the offset in `text` that is `line_count` lines after `offset`.
local function skip_lines(text, offset, line_count)
  for _ = 1, line_count do offset = (string.find(text, '\n', offset, true) or #text) + 1 end
  return offset
end

-- Return `lines` without the details of as many of the oldest runs as is needed to fit `max_bytes`.
local function remove_oldest_details(lines, max_bytes)
  if #lines <= max_bytes then return lines end
  local excess_bytes, parts, offset = #lines - max_bytes, {}, 1
  while excess_bytes > 0 do
    -- A plain search is much faster than a pattern. Only an exit status lies between the space and the first tab.
    local tab_index = string.find(lines, '\t', offset, true) or #lines
    local space_index, last_index = string.find(lines, ' %d*\t[^\n]*', math.max(tab_index - 11, offset))
    if not space_index then break end
    parts[#parts + 1] = string.sub(lines, offset, space_index)
    offset, excess_bytes = last_index + 1, excess_bytes - (last_index - space_index)
  end
  return table.concat(parts) .. string.sub(lines, offset)
end

-- Return the list of the latest runs and the list of failures. Each has the `total` number ever appended, and its lines
-- in `text` from `offset` on.
local function read_history(key)
  local stored = redis.call('MGET', key)[1] or ''
  local run_count, failure_count, failure_bytes, body_start = string.match(stored, '^(%d+) (%d+) (%d+)\n()')
  if not run_count or body_start + failure_bytes > #stored then -- missing or corrupt
    return {total = 0, text = '', offset = 1}, {total = 0, text = '', offset = 1}
  end
  local runs_start = body_start + failure_bytes
  return {total = tonumber(run_count), text = stored, offset = runs_start},
    {total = tonumber(failure_count), text = string.sub(stored, body_start, runs_start - 1), offset = 1}
end

-- Write both lists. The lines of the runs are passed in two parts, which saves a concatenation.
local function write_history(key, run_count, failures, old_text, new_text)
  local header = string.format('%d %d %d\n', run_count, failures.total, #failures.text)
  redis.call('SET', key, header .. failures.text .. old_text .. new_text, 'EX', HISTORY_TTL)
end

-- Return the lines of `list` with one more run, in two parts. A line has the run's times and outcome, then its details,
-- or a ditto mark (") if the next line has the same details.
local function append_line(list, times, details, max_lines, max_bytes)
  local text, new_text, last_index = list.text, times .. ' ' .. details .. '\n', -1
  local offset = skip_lines(text, list.offset, list.total >= max_lines and 1 or 0)
  if offset < #text and string.sub(text, -#details - 2) == ' ' .. details .. '\n' then
    new_text, last_index = '"\n' .. new_text, -#details - 2
  end
  text = string.sub(text, offset, last_index)
  return remove_oldest_details(text, max_bytes - #new_text), new_text
end

-- Convert `line_count` lines of `text`, from `offset` on, to archive lines. Return them, and the last run's start.
local function build_archive_lines(text, offset, line_count, previous_start)
  local lines = {}
  for index = 1, line_count do
    local start, duration, code, details, next_offset = string.match(text, '^(%d+),(%d*),(%l)( [^\n]*)\n()', offset)
    lines[index] = string.format('%d,', start - previous_start) .. duration .. code
      .. (details == ' "' and '\n' or details .. '\n')
    previous_start, offset = start, next_offset
  end
  return table.concat(lines), previous_start
end

-- Copy the oldest of the latest `runs` to the archive at `key`, and remove the runs beyond MAX_HISTORY_RUNS from it.
-- Runs are numbered from 1. The copy stays two batches ahead of their removal from `runs`, so that no run is lost if a
-- reporter of 0.2.0 stores the finish at which a batch is due.
local function archive_runs(key, runs)
  local removed_count, stored = runs.total - MAX_LATEST_RUNS, redis.call('MGET', key)[1] or ''
  local new_last_number = removed_count + 2 * ARCHIVE_BATCH_SIZE
  local first_number, last_number, last_start, offset = string.match(stored, '^(%d+) (%d+) (%d+)\n()')
  last_number = tonumber(last_number) or -1
  if removed_count == 0 or last_number < removed_count or last_number >= new_last_number then
    -- The archive is missing, or `runs` does not continue it.
    stored, first_number, last_number, last_start, offset = '', removed_count + 1, removed_count, 0, 1
  end
  local copy_offset = skip_lines(runs.text, runs.offset, last_number - removed_count)
  local copy_count = new_last_number - last_number
  local new_lines, new_last_start = build_archive_lines(runs.text, copy_offset, copy_count, last_start)
  local expired_count = math.max(runs.total - MAX_HISTORY_RUNS + 1 - first_number, 0)
  local lines = string.sub(stored, skip_lines(stored, offset, expired_count)) .. new_lines
  lines = remove_oldest_details(lines, MAX_ARCHIVE_BYTES)
  while #lines > MAX_ARCHIVE_BYTES do -- only runs that are weeks apart and take hours have such long lines
    lines, expired_count = string.sub(lines, skip_lines(lines, 1, 1)), expired_count + 1
  end
  local header = string.format('%d %d %d\n', first_number + expired_count, new_last_number, new_last_start)
  redis.call('SET', key, header .. lines, 'EX', HISTORY_TTL)
end

-- Add `run` to the history and store its output. `run` has `start`, an optional `duration`, and the report's `fields`.
-- If `fields.is_lease_expired` is set, `duration` is the time from the start to the last renewal.
local function add_to_history(record_key, run)
  local key, fields = record_key .. ':history', run.fields
  local runs, failures = read_history(key)
  local duration = run.duration and string.format('%d', run.duration) or ''
  local times = string.format('%d,%s,%s', run.start, duration, get_outcome_code(fields))
  local details = (fields.exit_status or '') .. '\t' .. (fields.signal or '') .. '\t'
    .. (fields.error or '') .. '\t' .. (fields.host or '')
  local output_key = record_key .. ':output'
  if fields.event == 'failure' or fields.event == 'killed' then
    output_key = output_key .. ':' .. failures.total % MAX_HISTORY_FAILURES
    local old_text, new_text = append_line(failures, times, details, MAX_HISTORY_FAILURES, MAX_FAILURE_BYTES)
    failures = {total = failures.total + 1, text = old_text .. new_text}
  end
  local old_text, new_text = append_line(runs, times, details, MAX_LATEST_RUNS, MAX_HISTORY_BYTES - #failures.text)
  runs = {total = runs.total + 1, text = old_text, offset = 1} -- the archive does not need the newest lines
  write_history(key, runs.total, failures, old_text, new_text)
  if fields.output then
    redis.call('SET', output_key, times .. '\n' .. fields.output, 'EX', OUTPUT_TTL)
  end
  if runs.total >= MAX_LATEST_RUNS and runs.total % ARCHIVE_BATCH_SIZE == 0 then
    pcall(archive_runs, record_key .. ':archive', runs) -- it raises on a corrupt line, or if an ACL denies the key
  end
end

-- Add a run that was read from the plain keys, or update its duration if the history already has it. Every replica sees
-- each such run, at first with no duration or with that of the previous run.
local function add_plain_run(record_key, run)
  local key = record_key .. ':history'
  local runs, failures = read_history(key)
  local _, comma_index = string.find(runs.text, string.format('%d,', run.start), runs.offset, true)
  if not comma_index then return add_to_history(record_key, run) end
  local suffix = string.match(runs.text, '^%d*(,u .*)', comma_index + 1)
  if suffix and run.duration then
    local prefix = string.sub(runs.text, runs.offset, comma_index)
    write_history(key, runs.total, failures, prefix, string.format('%d', run.duration) .. suffix)
  end
end
