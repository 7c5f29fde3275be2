-- Every change to the shared records, and every look at their state. One script, so each is atomic.
--
-- records  stream  one entry a record, with the id MILLISECONDS-SEQ; SEQ counts all records of the epoch
-- index    zset    score SEQ, member "ID SIZE MODEL_HASH": lets us trim without reading a record
-- models   zset    member "MODEL_HASH SEQ", in lexical order: for the limit per model
-- meta     hash    epoch, seq, ms, bytes, evicted, dropped, deletes
-- writer   string  the last batch of one writer, so that a batch sent twice counts once

local records, index, models, meta, writer = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local action, known_epoch, known_seq, new_epoch = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]
local max_records, max_bytes = tonumber(ARGV[5]), tonumber(ARGV[6])
local max_per_model, max_age_ms = tonumber(ARGV[7]), tonumber(ARGV[8])
local FIRST_ARGUMENT, WRITER_SECONDS = 9, 86400

local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local saved = redis.call("HMGET", meta, "epoch", "seq", "ms", "bytes", "evicted", "dropped", "deletes")
local epoch = saved[1]
local function number(position) return tonumber(saved[position]) or 0 end
local seq, ms, bytes, evicted, dropped, deletes = number(2), number(3), number(4), number(5), number(6), number(7)
local changed = false

-- The keys expire with max_age, and a server short of memory may evict any of them.
if not epoch or redis.call("EXISTS", records, index, models) < 3 then
  if redis.call("EXISTS", records, index, models) > 0 then redis.call("DEL", records, index, models) end
  changed, bytes = bytes > 0, 0
end
-- A server that came back from an old snapshot would give out the same numbers again.
if not epoch or (epoch == known_epoch and seq < known_seq) then
  epoch, changed = new_epoch, true
end

local function whole(value) return string.format("%.0f", value) end
local function model_member(model, number) return string.format("%s %016.0f", model, number) end

local function remove(member)
  local id, number, size, model = string.match(member, "^(%d+%-(%d+)) (%d+) (%w+)$")
  redis.call("XDEL", records, id)
  redis.call("ZREM", index, member)
  redis.call("ZREM", models, model_member(model, number))
  bytes, changed = bytes - size, true
end

local function remove_seq(number)
  local member = redis.call("ZRANGEBYSCORE", index, number, number)[1]
  if member then remove(member) end
  return member
end

local function trim()
  local count = redis.call("ZCARD", index)
  while count > 0 do
    local oldest = redis.call("ZRANGE", index, 0, 0)[1]
    local is_old = max_age_ms > 0 and tonumber(string.match(oldest, "^%d+")) <= now - max_age_ms
    if count <= max_records and bytes <= max_bytes and not is_old then return oldest end
    remove(oldest)
    count, evicted = count - 1, evicted + 1
  end
end

local function add(size, model, fields)
  seq, ms, bytes = seq + 1, math.max(ms, now), bytes + size
  local id = whole(ms) .. "-" .. whole(seq)
  redis.call("XADD", records, id, unpack(fields))
  redis.call("ZADD", index, whole(seq), id .. " " .. size .. " " .. model)
  redis.call("ZADD", models, 0, model_member(model, seq))
  local first, last = "[" .. model, "[" .. model .. "~"
  if max_per_model > 0 and redis.call("ZLEXCOUNT", models, first, last) > max_per_model then
    remove_seq(string.match(redis.call("ZRANGEBYLEX", models, first, last, "LIMIT", 0, 1)[1], "%d+$"))
    evicted = evicted + 1
  end
end

if action == "add" and tonumber(ARGV[FIRST_ARGUMENT]) > (tonumber(redis.call("GET", writer)) or 0) then
  -- First, since a server that is out of memory refuses a script only at its first write.
  redis.call("SET", writer, ARGV[FIRST_ARGUMENT], "EX", WRITER_SECONDS)
  -- Records that overflowed a writer's queue leave a gap in the numbers, which is how subscribers learn of them.
  local lost = tonumber(ARGV[FIRST_ARGUMENT + 1])
  seq, dropped, changed = seq + lost, dropped + lost, true
  local position = FIRST_ARGUMENT + 2
  while position <= #ARGV do
    local last = position + 2 + ARGV[position + 2]
    add(ARGV[position], ARGV[position + 1], { unpack(ARGV, position + 3, last) })
    position = last + 1
  end
  for _, key in ipairs({ records, index, models }) do
    if max_age_ms > 0 then redis.call("PEXPIRE", key, whole(max_age_ms)) else redis.call("PERSIST", key) end
  end
elseif action == "delete" then
  for position = FIRST_ARGUMENT, #ARGV do remove_seq(ARGV[position]) end
  deletes, changed = deletes + 1, true
end

local oldest = trim()
if changed then
  redis.call("HSET", meta, "epoch", epoch, "seq", whole(seq), "ms", whole(ms), "bytes", whole(bytes),
    "evicted", whole(evicted), "dropped", whole(dropped), "deletes", whole(deletes))
end
local first_seq = oldest and tonumber(string.match(oldest, "^%d+%-(%d+)")) or seq + 1
return { epoch, seq, ms, first_seq, redis.call("ZCARD", index), bytes, evicted, dropped, deletes, now }
