-- Maintain `outcomes` in a run record: the runs since a recent failure or retry, as {start, duration, code, omitted}.
-- Only the exporter knows the schedule, so it derives the results of fire times from this list.
local OUTCOME_CODES_BY_EVENT = {success = 's', failure = 'f', killed = 'f', retry = 'r', unknown = 'u'}
local RECOVERY_TIME_MS = 300000 -- successes this far apart are not those of replicas at one fire time
local REPLICA_START_SPREAD_MS = 900 -- successes this close together are taken for one
local MAX_CONSECUTIVE_SUCCESSES = 6 -- enough to include a successful fire time; a further one replaces the last
local UNTHINNED_OUTCOME_COUNT = 8 -- the first failures of a streak decide whether it reached the threshold before a pause

-- Return the index from `first` to `last` for which `get_value` is smallest.
local function find_min_index(first, last, get_value)
  local min_index, min_value = first, math.huge
  for i = first, last do
    local value = get_value(i)
    if value < min_value then min_index, min_value = i, value end
  end
  return min_index
end

-- Return the start of the first success that follows every failure and retry in `outcomes`, or nil.
local function find_recovery_start(outcomes)
  local recovery_start, last_failure_end = nil, 0
  for _, outcome in ipairs(outcomes) do
    if outcome[3] ~= 's' then
      recovery_start, last_failure_end = nil, math.max(last_failure_end, outcome[1] + outcome[2])
    elseif not recovery_start and outcome[1] >= last_failure_end then
      recovery_start = outcome[1]
    end
  end
  return recovery_start
end

-- Return the end of the latest success in `outcomes`, or 0.
local function get_last_success_end(outcomes)
  local last_end = 0
  for i = 1, #outcomes do
    if outcomes[i][3] == 's' then last_end = math.max(last_end, outcomes[i][1] + outcomes[i][2]) end
  end
  return last_end
end

-- Remove one entry from the full list `outcomes`. An unbroken streak is thinned where it is densest, so that many tries
-- at one fire time do not displace the earlier fire times. The next entry counts the failures that it omits.
local function shorten_outcomes(outcomes)
  if get_last_success_end(outcomes) > 0 then
    table.remove(outcomes, 1)
    return
  end
  local index = find_min_index(UNTHINNED_OUTCOME_COUNT + 1, #outcomes - 1, function(i)
    return outcomes[i + 1][1] - outcomes[i - 1][1]
  end)
  local removed = table.remove(outcomes, index)
  local omitted_count = (outcomes[index][4] or 0) + (removed[4] or 0) + (removed[3] == 'r' and 0 or 1)
  outcomes[index][4] = omitted_count > 0 and omitted_count or nil
end

local function has_only_successes(outcomes)
  for _, outcome in ipairs(outcomes) do
    if outcome[3] ~= 's' then return false end
  end
  return true
end

-- Return whether the last entry of `outcomes` is a success that a new one with `start` and `duration` makes redundant.
local function should_replace_last_success(outcomes, start, duration)
  local last = outcomes[#outcomes]
  if not last or last[3] ~= 's' or start < last[1] or start + duration < last[1] + last[2] then return false end
  if start - last[1] < REPLICA_START_SPREAD_MS then return true end
  for i = #outcomes - MAX_CONSECUTIVE_SUCCESSES + 1, #outcomes do
    if not outcomes[i] or outcomes[i][3] ~= 's' then return false end
  end
  return true
end

-- Add a finished run to `record.outcomes`, or delete the list once the shard has recovered. The list is kept while
-- the shard `has_open_run`, which may yet fail. Call this before `record.success` includes the run.
local function add_outcome(record, start, duration, code, has_open_run)
  local outcomes = record.outcomes or {}
  local last_outcome = outcomes[#outcomes]
  if code == 'u' and not (last_outcome and last_outcome[3] == 'r') then return end
  -- The list lacks a success that was reported before its first entry, or by a reporter of an earlier release.
  if last_outcome and (record.success or 0) > outcomes[1][1] and record.success > get_last_success_end(outcomes) then
    local success_duration = record.success_duration or 0
    table.insert(outcomes, {record.success - success_duration, success_duration, 's'})
  elseif code == 's' and should_replace_last_success(outcomes, start, duration) then
    table.remove(outcomes)
  end
  table.insert(outcomes, {start, duration, code})
  while #outcomes > MAX_RECENT_OUTCOMES do shorten_outcomes(outcomes) end
  local has_recovered = code == 's' and not has_open_run
    and (has_only_successes(outcomes) or start - (find_recovery_start(outcomes) or start) > RECOVERY_TIME_MS)
  record.outcomes = not has_recovered and outcomes or nil
end

