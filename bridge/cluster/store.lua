-- Everything that must be atomic. ARGV is the action, this replica's id, and the action's arguments.
local action, me = ARGV[1], ARGV[2]
local prefix = KEYS[1] or 'mcpbridge:' -- in a Cluster it has a hash tag
local leases, replicas, servers = prefix .. 'leases', prefix .. 'replicas', prefix .. 'servers'
local generation, settling, replaced = prefix .. 'generation', prefix .. 'settling', prefix .. 'replaced'
local VERSION, DAY = 1, 86400000

-- A server that takes no writes may be stale, so it must not answer at all. These two writes change nothing.
-- One that is out of memory refuses only the second, and may still forget.
if action == 'forget' then
  redis.call('ZREM', leases, '')
else
  redis.call('ZADD', leases, 'XX', 0, '')
end
local replication = redis.pcall('INFO', 'replication')
if type(replication) == 'string' and string.find(replication, 'role:slave', 1, true) then
  return redis.error_reply('READONLY what a replica takes is lost')
end

local function now()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function leased(replica)
  return tonumber(redis.call('ZSCORE', leases, replica) or 0) > now()
end

local function session(key)
  local found = redis.call('HMGET', prefix .. 'session:' .. key, 'owner', 'epoch', 'version')
  return prefix .. 'session:' .. key, found[1], tonumber(found[2]), tonumber(found[3]) or VERSION
end

-- The note that a client's own ID has called a tool.
local function use(key)
  return prefix .. 'used:' .. key
end

-- Records may be missing from a store that is new, restarted from a snapshot, or failed over.
local function current()
  local info = redis.pcall('INFO', 'server')
  local run = type(info) == 'string' and string.match(info, 'run_id:(%x+)') or ''
  return string.match(redis.call('GET', generation) or '', '^(%x*) ') == run, run
end

-- An owner reads this list before it trusts its sessions again.
local function tell_loser(owner, key, epoch)
  if owner and owner ~= '' and owner ~= me then
    redis.call('SADD', prefix .. 'lost:' .. owner, key .. ' ' .. epoch)
    redis.call('PEXPIRE', prefix .. 'lost:' .. owner, 7 * DAY)
  end
end

if action == 'beat' then
  local info, lease, behind = ARGV[3], ARGV[4], ARGV[5] == '1'
  local unchanged, run = current()
  if not unchanged then
    if redis.call('EXISTS', generation) == 1 then -- until the owners have caught up, a record may name a former one
      redis.call('SET', replaced, 1, 'PX', lease)
    else
      redis.call('SET', prefix .. 'young', 1, 'PX', DAY)
    end
    redis.call('SET', generation, run .. ' ' .. now())
  end
  if behind or not unchanged then -- until the owners have caught up, no session counts as unknown
    redis.call('SET', settling, 1, 'PX', lease)
  end
  redis.call('ZADD', leases, now() + lease, me)
  redis.call('HSET', replicas, me, info)
  for _, gone in ipairs(redis.call('ZRANGEBYSCORE', leases, 0, now() - DAY)) do
    redis.call('ZREM', leases, gone)
    redis.call('HDEL', replicas, gone)
  end
  local live = redis.call('HMGET', replicas, unpack(redis.call('ZRANGEBYSCORE', leases, now(), '+inf')))
  return {redis.call('GET', generation), live, redis.call('SMEMBERS', prefix .. 'lost:' .. me)}

elseif action == 'heard' then
  for index = 3, #ARGV do
    redis.call('SREM', prefix .. 'lost:' .. me, ARGV[index])
  end

elseif action == 'leave' then
  redis.call('ZREM', leases, me)
  redis.call('HDEL', replicas, me)

elseif action == 'peer' then
  return {redis.call('HGET', replicas, ARGV[3]) or '', leased(ARGV[3]) and 1 or 0}

elseif action == 'look_up' then
  local fields = redis.call('HGETALL', (session(ARGV[3])))
  return {fields, (#fields > 0 or (current() and redis.call('EXISTS', settling) == 0)) and 1 or 0}

elseif action == 'save' then
  local name, owner, epoch, version = session(ARGV[3])
  local my_epoch, ttl = tonumber(ARGV[4]), ARGV[5]
  if version > VERSION or (owner and owner ~= me and epoch >= my_epoch) then
    return 0
  end
  tell_loser(owner, ARGV[3], my_epoch)
  redis.call('HSET', name, unpack(ARGV, 8))
  redis.call('PEXPIRE', name, ttl)
  if ARGV[6] ~= '' then
    redis.call('SET', use(ARGV[6]), 1, 'PX', ARGV[7])
  end

elseif action == 'server_name' then
  if ARGV[4] then
    redis.call('HSET', servers, ARGV[3], ARGV[4])
  end
  return redis.call('HGET', servers, ARGV[3]) or ''

elseif action == 'used' then
  return redis.call('EXISTS', use(ARGV[3])) + ARGV[4] * redis.call('EXISTS', prefix .. 'young')

elseif action == 'forget' then
  local name, owner, _, version = session(ARGV[3])
  if owner == me and version <= VERSION then
    redis.call('DEL', name, use(ARGV[4]))
  end

elseif action == 'adopt' then
  local name, owner, epoch = session(ARGV[3])
  if not current() or redis.call('EXISTS', replaced) == 1 then
    return {{}, 0}
  end
  if owner ~= ARGV[4] or epoch ~= tonumber(ARGV[5]) or (owner ~= me and leased(owner)) then
    return {{}, 1}
  end
  redis.call('HSET', name, 'owner', me, 'epoch', epoch + 1)
  tell_loser(owner, ARGV[3], epoch + 1)
  return {redis.call('HGETALL', name), 1}
end
return 1
