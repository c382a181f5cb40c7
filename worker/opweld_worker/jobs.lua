-- Every change to a job, each one atomic and on Redis's clock.
-- ARGV: the operation, its arguments as JSON, and the lease, retention and backstop in seconds.
--
--   job:ID         hash    the record; `token` names the one attempt that may write to it
--   log:ID         list    its last lines
--   queued:ARCH    zset    ids by creation, so a job that is retried goes first
--   leases         zset    running ids by deadline
--   expiry         zset    final ids by the time they are deleted
--   index:F:STATE  zset    ids by creation, for each combination F of list filters
--   garbage        zset    artifact folders that no job owns, by the time they are deleted
--   key:K          string  the job of an idempotency key
--   turn:NODE      string  the attempt that may benchmark

local args = cjson.decode(ARGV[2])
local lease, retention, backstop = tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5]
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

local ARCHS = {'any', 'aarch64', 'x86_64'}
local LOG_LINES = 1000
local CONDEMNED = 0

local function call(command, key, ...) return redis.call(command, 'opweld:' .. key, ...) end
local function after(seconds) return string.format('%.6f', now + seconds) end
local function milliseconds(seconds) return string.format('%.0f', seconds * 1000) end

-- A full Redis lets a script go on once it has begun with a command that frees memory. Accepted
-- jobs must still end, and be deleted.
local function even_if_full() call('DEL', 'nothing') end

local function fetch(id)
  local fields = call('HGETALL', 'job:' .. id)
  if #fields == 0 then return nil end
  local job = {}
  for i = 1, #fields, 2 do job[fields[i]] = fields[i + 1] end
  return job
end

local function update(job, changes)
  for field, value in pairs(changes) do
    job[field] = value or nil
    if value then
      call('HSET', 'job:' .. job.id, field, value)
    else
      call('HDEL', 'job:' .. job.id, field)
    end
  end
end

local function log(job, line)
  local key = 'log:' .. job.id
  call('RPUSH', key, line)
  call('LTRIM', key, -LOG_LINES, -1)
  call('EXPIRE', key, backstop)
end

local function index(job, state)
  for filter in job.filters:gmatch('%S+') do
    local key = 'index:' .. filter .. ':' .. state
    call('ZADD', key, job.created, job.id)
    call('EXPIRE', key, backstop)
  end
end

local function unindex(job, state)
  for filter in job.filters:gmatch('%S+') do
    call('ZREM', 'index:' .. filter .. ':' .. state, job.id)
  end
end

local function move(job, state)
  if job.state then unindex(job, job.state) end
  call('ZREM', 'queued:' .. job.arch, job.id)
  call('ZREM', 'leases', job.id)
  update(job, {state = state, waits_for_benchmark = false})
  index(job, state)
  index(job, 'all')
  call('EXPIRE', 'job:' .. job.id, backstop)
end

local function enqueue(job)
  move(job, 'queued')
  update(job, {token = false, stage = false})
  call('ZADD', 'queued:' .. job.arch, job.created, job.id)
end

local function settle(job, state, outcome)
  move(job, state)
  update(job, {finished = after(0), expires = after(retention), outcome = outcome})
  call('ZADD', 'expiry', job.expires, job.id)
  call('ZADD', 'garbage', CONDEMNED, job.inputs)
  call('HINCRBY', 'totals', state, 1)
  call('HINCRBYFLOAT', 'totals', 'seconds', string.format('%.3f', now - job.created))
end

local function fail(job, code, message)
  update(job, {token = false})
  settle(job, 'failed', cjson.encode({error = {code = code, message = message}}))
end

local function cancel(job)
  if job.finished then return end
  update(job, {token = false})
  settle(job, 'cancelled')
end

local function erase(job)
  unindex(job, job.state)
  unindex(job, 'all')
  call('ZREM', 'expiry', job.id)
  if job.outputs then call('ZADD', 'garbage', CONDEMNED, job.outputs) end
  if job.key then call('DEL', 'key:' .. job.key) end
  call('DEL', 'log:' .. job.id)
  call('DEL', 'job:' .. job.id)
end

-- The jobs in `key` that are due by `deadline`. An entry whose record is gone is dropped.
local function due(key, deadline, limit)
  local jobs = {}
  for _, id in ipairs(call('ZRANGEBYSCORE', key, '-inf', deadline, 'LIMIT', 0, limit)) do
    local job = fetch(id)
    if job then table.insert(jobs, job) else call('ZREM', key, id) end
  end
  return jobs
end

-- Whether a folder is still whole. If it may have been swept, what came later must go too.
local function intact(folder)
  if tonumber(call('ZSCORE', 'garbage', folder) or CONDEMNED) ~= CONDEMNED then return true end
  call('ZADD', 'garbage', CONDEMNED, folder)
  return false
end

-- The queued jobs that count against a new one for `wanted`. Those that wait for another
-- architecture with no worker do not, or they could keep all others out.
local function queue_length(wanted)
  local counted = {any = true, [wanted] = true}
  for _, worker in ipairs(call('ZRANGEBYSCORE', 'workers', after(0), '+inf')) do
    counted[cjson.decode(worker).arch] = true
  end
  local length = 0
  for arch in pairs(counted) do length = length + call('ZCARD', 'queued:' .. arch) end
  return length
end

local function keyed()
  local id = args.key and call('GET', 'key:' .. args.key)
  return id and fetch(id) or nil
end

local function records(ids)
  local jobs = {}
  for _, id in ipairs(ids) do jobs[id] = fetch(id) end
  return jobs
end

local operations = {}

function operations.get() return records(args.ids) end
function operations.running() return records(call('ZRANGE', 'leases', 0, -1)) end
function operations.queue_length() return queue_length(args.arch) end
operations.keyed = keyed

function operations.page()
  local key = 'index:' .. args.filter .. ':' .. args.state
  return records(call('ZREVRANGEBYSCORE', key, '(' .. args.before, 0, 'LIMIT', 0, args.limit))
end

function operations.create()
  local job = keyed()
  if job then return job end
  if queue_length(args.fields.arch) >= args.max_queued then return 'queue_full' end
  if not intact(args.fields.inputs) then return 'swept' end
  job = {id = args.fields.id}
  update(job, args.fields)
  update(job, {created = after(0), attempts = '0', key = args.key})
  enqueue(job)
  if args.key then call('SET', 'key:' .. args.key, job.id, 'EX', backstop) end
  call('ZREM', 'garbage', job.inputs)
  return job
end

function operations.claim()
  even_if_full()
  local job = due('queued:' .. args.arch, '+inf', 1)[1]
  if not job then return nil end
  move(job, 'running')
  update(job, {
    token = args.token, worker = args.worker, attempts = tostring(job.attempts + 1),
    started = after(0),
  })
  call('ZADD', 'leases', after(lease), job.id)
  return job
end

function operations.renew()
  even_if_full()
  local job = fetch(args.id)
  if not job or job.token ~= args.token or job.finished then return false end
  call('ZADD', 'leases', after(lease), job.id)
  update(job, {stage = args.stage, waits_for_benchmark = args.waiting and '1'})
  for _, line in ipairs(args.lines) do log(job, line) end
  return true
end

function operations.finish()
  even_if_full()
  local job = fetch(args.id)
  if not job or job.token ~= args.token then return false end
  -- The same attempt again: its first answer was lost.
  if job.finished then return true end
  if args.outputs then
    if not intact(args.outputs) then return false end
    call('ZREM', 'garbage', args.outputs)
    update(job, {outputs = args.outputs, stage = false})
  end
  settle(job, args.state, args.outcome)
  return true
end

function operations.hand_back()
  even_if_full()
  local job = fetch(args.id)
  if not job or job.token ~= args.token or job.finished then return false end
  update(job, {forgiven = tostring((job.forgiven or 0) + 1)})
  enqueue(job)
  return true
end

function operations.cancel()
  even_if_full()
  local job = fetch(args.id)
  if job then cancel(job) end
  return job
end

function operations.delete()
  even_if_full()
  local job = fetch(args.id)
  if job then
    cancel(job)
    erase(job)
  end
end

function operations.turn()
  even_if_full()
  local key = 'turn:' .. args.node
  if (call('GET', key) or args.token) ~= args.token then return false end
  if args.wanted then call('SET', key, args.token, 'PX', milliseconds(lease)) else call('DEL', key) end
  return args.wanted
end

function operations.hold()
  even_if_full()
  if not args.new and not intact(args.folder) then return false end
  call('ZADD', 'garbage', after(3 * lease), args.folder)
  return true
end

function operations.abandon()
  even_if_full()
  call('ZADD', 'garbage', 'XX', CONDEMNED, args.folder)
end

-- Condemns those of the folders, each with the id in its name, that nothing knows of.
function operations.disown()
  even_if_full()
  for folder, id in pairs(args.folders) do
    local job = fetch(id) or {}
    if folder ~= job.outputs and (folder ~= job.inputs or job.finished) then
      call('ZADD', 'garbage', 'NX', CONDEMNED, folder)
    end
  end
end

-- Returns the state that each job with a lost worker went to.
function operations.reap()
  even_if_full()
  -- If no reaper got through for a while, Redis was away, and nobody could renew.
  if not call('GET', 'reaped') then call('SET', 'grace', 1, 'PX', milliseconds(lease)) end
  call('SET', 'reaped', 1, 'PX', milliseconds(lease / 2))

  local lost = {}
  if not call('GET', 'grace') then
    for _, job in ipairs(due('leases', after(0), 100)) do
      local message = 'worker ' .. job.worker .. ' stopped answering in attempt ' .. job.attempts
      log(job, message)
      call('HINCRBY', 'totals', 'lost', 1)
      if job.attempts - (job.forgiven or 0) < args.max_attempts then
        enqueue(job)
      else
        fail(job, 'worker_lost', message .. ', the last one')
      end
      lost[job.id] = job.state
    end
    for _, folder in ipairs(call('ZRANGEBYSCORE', 'garbage', 1, after(0))) do
      call('ZADD', 'garbage', CONDEMNED, folder)
    end
  end
  for _, arch in ipairs(ARCHS) do
    for _, job in ipairs(due('queued:' .. arch, after(-retention), 100)) do
      fail(job, 'expired', 'no worker for arch "' .. arch .. '" took the job in time')
    end
  end
  for _, job in ipairs(due('expiry', after(0), 500)) do erase(job) end
  return lost
end

return cjson.encode(operations[ARGV[1]]() or false)
