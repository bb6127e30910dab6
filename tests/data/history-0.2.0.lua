-- The history script of release 0.2.0, unchanged, after the constants that its Python code prepends.
local KEPT_RUNS, KEPT_FAILURES, HISTORY_LIFETIME, OUTPUT_LIFETIME = 50, 10, '34560000', '3024000'
-- Adds runs to a shard's history, whose form docs/storage.md gives. It is a string, so that a
-- reporter needs no further rights, and its keys are not declared, so that a refusal of one of
-- them does not refuse the whole script.
local MAX_HISTORY_BYTES, MAX_FAILURE_BYTES = 3500, 1000
local LETTERS = {success = 's', failure = 'f', killed = 'k', unknown = 'u'}

local function read_history(key)
  local stored = redis.call('MGET', key)[1] or ''
  local runs, failures, size, first = string.match(stored, '^(%d+) (%d+) (%d+)\n()')
  if not runs or first + size > #stored then -- missing or damaged
    return {total = 0, lines = ''}, {total = 0, lines = ''}
  end
  return {total = tonumber(runs), lines = string.sub(stored, first + size)},
    {total = tonumber(failures), lines = string.sub(stored, first, first + size - 1)}
end

local function write_history(key, runs, failures)
  local head = string.format('%d %d %d\n', runs.total, failures.total, #failures.lines)
  redis.call('SET', key, head .. failures.lines .. runs.lines, 'EX', HISTORY_LIFETIME)
end

-- A line is its run's times and outcome, then its details, or " if the next line has the same.
local function append(list, times, details, max_lines, max_bytes)
  local lines = list.lines
  if list.total >= max_lines then
    lines = string.sub(lines, (string.find(lines, '\n', 1, true) or #lines) + 1)
  end
  if string.sub(lines, -#details - 2) == ' ' .. details .. '\n' then
    lines = string.sub(lines, 1, -#details - 2) .. '"\n'
  end
  lines = lines .. times .. ' ' .. details .. '\n'
  -- With no room, the oldest runs give up their details rather than their places.
  while #lines > max_bytes do
    local shorter, found = string.gsub(lines, ' %d*\t[^\n]*', ' ', 1)
    if found == 0 then break end
    lines = shorter
  end
  list.lines, list.total = lines, list.total + 1
end

-- `run` has `start`, perhaps `duration`, and `facts` with the fields of a report.
local function add_to_history(record_key, run)
  local key, facts = record_key .. ':history', run.facts
  local runs, failures = read_history(key)
  local duration = run.duration and string.format('%d', run.duration) or ''
  local times = string.format('%d,%s,%s', run.start, duration, LETTERS[facts.event])
  local details = (facts.exit_status or '') .. '\t' .. (facts.signal or '') .. '\t'
    .. (facts.error or '') .. '\t' .. (facts.host or '')
  local output_key = record_key .. ':output'
  if facts.event == 'failure' or facts.event == 'killed' then
    output_key = output_key .. ':' .. failures.total % KEPT_FAILURES
    append(failures, times, details, KEPT_FAILURES, MAX_FAILURE_BYTES)
  end
  append(runs, times, details, KEPT_RUNS, MAX_HISTORY_BYTES - #failures.lines)
  write_history(key, runs, failures)
  if facts.output then
    redis.call('SET', output_key, times .. '\n' .. facts.output, 'EX', OUTPUT_LIFETIME)
  end
end

-- For a run seen on the plain keys, which every replica sees, first with no duration or
-- with that of the run before.
local function add_once(record_key, run)
  local key = record_key .. ':history'
  local runs, failures = read_history(key)
  local _, comma = string.find(runs.lines, string.format('%d,', run.start), 1, true)
  if not comma then return add_to_history(record_key, run) end
  local rest = string.match(runs.lines, '^%d*(,u .*)', comma + 1)
  if rest and run.duration then
    runs.lines = string.sub(runs.lines, 1, comma) .. string.format('%d', run.duration) .. rest
    write_history(key, runs, failures)
  end
end

