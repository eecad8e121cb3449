-- Amounts are text throughout, since Lua's numbers are floats.
--
-- FIGURES is one hash, so that it is lost whole or not at all. For each allowance it has
--   s:KEY  spent: the ledger's spend plus the settled holds       l:KEY  the ledger's part of that
--   h:KEY  held                                                   e:KEY  its expiry, or ''
-- It also has the sync cursor in 'mark', and in c:SCOPE the server's run id when that scope was
-- counted. Figures from another run are not trusted, since they may come from an old snapshot.
-- HOLDS has [taken_ms, held, spent, KEY...] for each call, until the ledger has its result.
local FIGURES, HOLDS, run, action = KEYS[1], KEYS[2], ARGV[1], ARGV[2]

local function add(field, amount, sign)
  if amount ~= '0' then redis.call('HINCRBY', FIGURES, field, (sign or '') .. amount) end
end

local function exceeds(limit, ...)
  local dollars, nanos = -(tonumber(limit:sub(1, -10)) or 0), -tonumber(limit:sub(-9))
  for _, amount in ipairs({...}) do
    dollars = dollars + (tonumber(amount:sub(1, -10)) or 0)
    nanos = nanos + tonumber(amount:sub(-9))
  end
  return dollars * 1e9 + nanos > 0
end

local function is_job(key) return key:sub(1, 4) == 'job ' end

local function hold_of(call)
  local json = redis.call('HGET', HOLDS, call)
  return json and cjson.decode(json)
end

-- From now on the call counts as `spent`, and holds nothing.
local function count(hold, key, spent)
  if redis.call('HEXISTS', FIGURES, 'e:' .. key) == 1 then
    add('h:' .. key, hold[2], '-')
    add('s:' .. key, hold[3], '-')
    add('s:' .. key, spent)
  end
end

local function counted_amount(hold) return hold[2] ~= '0' and hold[2] or hold[3] end

local function settle(call, spent)
  local hold = hold_of(call)
  if not hold then return end
  spent = spent or counted_amount(hold)
  for i = 4, #hold do count(hold, hold[i], spent) end
  hold[2], hold[3] = '0', spent
  redis.call('HSET', HOLDS, call, cjson.encode(hold))
end

if action == 'hold' then
  -- Returns nothing if the hold is granted; else 'uncounted', or each claim's spent and held.
  local call, nanos, least, force = ARGV[3], ARGV[5], ARGV[6], ARGV[7] == '1'
  local figures, is_short = {}, false
  for i = 8, #ARGV, 3 do
    local key, limit = ARGV[i], ARGV[i + 1]
    local stored = redis.call('HMGET', FIGURES, 's:' .. key, 'h:' .. key, 'c:' .. key:match('^%S*'))
    if stored[3] ~= run and not (force or is_job(key)) then return 'uncounted' end
    local spent, held = stored[1] or '0', stored[2] or '0'
    figures[#figures + 1] = {spent, held}
    is_short = is_short or exceeds(limit, spent, least)
      or held ~= '0' and exceeds(limit, spent, held, nanos)
  end
  if force or not is_short then
    local hold, has = hold_of(call) or {ARGV[4], nanos, '0'}, {}
    for i = 4, #hold do has[hold[i]] = true end
    for i = 8, #ARGV, 3 do
      local key = ARGV[i]
      if not has[key] then
        hold[#hold + 1] = key
        redis.call('HSET', FIGURES, 'e:' .. key, ARGV[i + 2])
        add('h:' .. key, hold[2])
        add('s:' .. key, hold[3])
      end
    end
    redis.call('HSET', HOLDS, call, cjson.encode(hold))
  end
  return is_short and figures

elseif action == 'settle' then
  for i = 3, #ARGV, 2 do settle(ARGV[i], ARGV[i + 1]) end

elseif action == 'write off' then
  for i = 3, #ARGV do settle(ARGV[i]) end

elseif action == 'sync' then
  if (redis.call('HGET', FIGURES, 'mark') or '') ~= ARGV[3] then return 0 end
  local step = cjson.decode(ARGV[4])
  for field, value in pairs(step.fields) do redis.call('HSET', FIGURES, field, value) end
  for _, change in ipairs(step.spend) do
    redis.call('HSETNX', FIGURES, 'e:' .. change[1], change[3])
    add('l:' .. change[1], change[2])
    add('s:' .. change[1], change[2])
  end
  for _, call in ipairs(step.ended) do
    local hold = hold_of(call) or {}
    -- The ledger does not know about jobs' limits, so a job's calls stay counted here.
    for i = 4, #hold do count(hold, hold[i], is_job(hold[i]) and counted_amount(hold) or '0') end
    redis.call('HDEL', HOLDS, call)
  end
  return 1

elseif action == 'forget' then
  -- Deletes the listed allowances that expire before ARGV[3], or all of them if that is ''.
  for i = 4, #ARGV do
    local key = ARGV[i]
    local expires = tonumber(redis.call('HGET', FIGURES, 'e:' .. key) or '')
    if ARGV[3] == '' or expires and expires < tonumber(ARGV[3]) then
      redis.call('HDEL', FIGURES, 's:' .. key, 'h:' .. key, 'l:' .. key, 'e:' .. key)
    end
  end

elseif action == 'trim' then
  -- Removes deleted allowances from the listed holds.
  for i = 3, #ARGV do
    local hold = hold_of(ARGV[i]) or {}
    for at = #hold, 4, -1 do
      if redis.call('HEXISTS', FIGURES, 'e:' .. hold[at]) == 0 then table.remove(hold, at) end
    end
    if #hold > 3 then
      redis.call('HSET', HOLDS, ARGV[i], cjson.encode(hold))
    else
      redis.call('HDEL', HOLDS, ARGV[i])
    end
  end

elseif action == 'ping' then
  -- A write, since a server that is full, paused or a replica still answers reads.
  redis.call('HSET', FIGURES, 'ping', '')
end
