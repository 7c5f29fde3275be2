-- Every change to the shared records, and every look at their state. One script, so each is atomic.
--
-- records  stream  one entry a record, with the id MILLISECONDS-SEQ; SEQ counts all records of the epoch
-- index    zset    score SEQ, member "ID SIZE MODEL_HASH": lets us trim without reading a record
-- models   zset    member "MODEL_HASH SEQ", in lexical order: for the limit per model
-- meta     hash    epoch, seq, ms, bytes, evicted, dropped, deletes, records
-- writer   string  the last batch of one writer, so that a batch sent twice counts once
-- requests hash    "cause:SEQ" a record's cause, "calls:ID" how many records have that cause, "request:ID" the cause's
--                  own fields, annotations and error, a line each; and the "bytes" of all those
-- unread   zset    calls that are only counted: score the start, member the fields and annotations. Not used here.
-- media    hash    "list:SEQ" a record's media as JSON, "content:DIGEST" one content, "uses:DIGEST" how many entries of
--                  lists name it; and the "bytes" of the lists and contents
-- with_media zset  score and member SEQ, for each list: finds those whose records an older release has removed
-- erasures zset    what recent deletions keep workers from writing: score its number, member its JSON

local records, index, models, meta, writer, requests = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5], KEYS[6]
local media, with_media, erasures = KEYS[7], KEYS[8], KEYS[9]
local action, known_epoch, known_seq, new_epoch = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]
local max_records, max_bytes = tonumber(ARGV[5]), tonumber(ARGV[6])
local max_per_model, max_age_ms = tonumber(ARGV[7]), tonumber(ARGV[8])
local FIRST_ARGUMENT, WRITER_SECONDS, RECORD_OVERHEAD = 9, 86400, 1500
-- Shares of the server's maxmemory: how full we let it get, and how much of it we keep all the same.
local HIGH_MARK, OUR_SHARE = 0.8, 0.1

local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local saved = redis.call("HMGET", meta, "epoch", "seq", "ms", "bytes", "evicted", "dropped", "deletes", "records")
local epoch = saved[1]
local function number(position) return tonumber(saved[position]) or 0 end
local seq, ms, bytes, evicted, dropped, deletes = number(2), number(3), number(4), number(5), number(6), number(7)
local changed = false

local function whole(value) return string.format("%.0f", value) end
local function model_member(model, number) return string.format("%s %016.0f", model, number) end
local function parts_of(member) return string.match(member, "^(%d+%-(%d+)) (%d+) (%w+)$") end
local function failed_with(reply, word) return type(reply) == "table" and string.find(reply.err or "", word) end

local function set_expiry()
  for _, key in ipairs({ records, index, models, requests, media, with_media }) do
    if max_age_ms > 0 then redis.call("PEXPIRE", key, whole(max_age_ms)) else redis.call("PERSIST", key) end
  end
end

-- A full server refuses what takes memory only if the script has written nothing before. So that is asked first.
local batch = action == "add" and tonumber(ARGV[FIRST_ARGUMENT])
local is_new_batch = batch and batch > (tonumber(redis.call("GET", writer)) or 0)
local is_full = is_new_batch and failed_with(redis.pcall("HINCRBY", meta, "seq", 0), "OOM")
-- This write changes nothing. It lets the others through on a full server, and a replica refuses it.
local is_primary = not failed_with(redis.pcall("HDEL", meta, "none"), "READONLY")

local function rebuild_index()
  local model_of, after = {}, "-"
  for _, member in ipairs(redis.call("ZRANGE", models, 0, -1)) do
    local model, number = string.match(member, "^(%w+) (%d+)$")
    model_of[tonumber(number)] = model
  end
  repeat
    local page = redis.call("XRANGE", records, after, "+", "COUNT", 8)
    for _, entry in ipairs(page) do
      local number, size = tonumber(string.match(entry[1], "%d+$")), RECORD_OVERHEAD
      for position = 2, #entry[2], 2 do size = size + #entry[2][position] end
      redis.call("ZADD", index, whole(number), entry[1] .. " " .. size .. " " .. (model_of[number] or "0"))
      after = "(" .. entry[1]
    end
  until #page == 0
end

local function rebuild_from_index()
  bytes = 0
  for _, member in ipairs(redis.call("ZRANGE", index, 0, -1)) do
    local id, number, size, model = parts_of(member)
    redis.call("ZADD", models, 0, model_member(model, number))
    seq, ms, bytes = math.max(seq, number), math.max(ms, string.match(id, "^%d+")), bytes + size
  end
end

-- The keys expire with max_age, and a server short of memory may evict any of them. The stream gives the others.
if redis.call("XLEN", records) == 0 then
  local gone = redis.call("ZCARD", index)
  if gone == 0 and bytes > 0 then gone = number(8) end
  local others = { index, models, requests, media, with_media }
  if redis.call("EXISTS", unpack(others)) > 0 then redis.call("DEL", unpack(others)) end
  evicted, changed, bytes = evicted + gone, bytes > 0, 0
elseif not epoch or redis.call("EXISTS", index, models) < 2 then
  if redis.call("EXISTS", index) == 0 then rebuild_index() end
  rebuild_from_index()
  set_expiry()
  if not epoch and known_epoch ~= "" then epoch, deletes = known_epoch, now end
  changed = true
end
-- A server that came back from an old snapshot would give out the same numbers again.
if not epoch or (epoch == known_epoch and seq < known_seq) then
  epoch, changed = new_epoch, true
end

local request_bytes = tonumber(redis.call("HGET", requests, "bytes")) or 0

local function set_request(id, data)
  local growth = (data and #data or 0) - redis.call("HSTRLEN", requests, "request:" .. id)
  if data then redis.call("HSET", requests, "request:" .. id, data) else redis.call("HDEL", requests, "request:" .. id) end
  request_bytes = redis.call("HINCRBY", requests, "bytes", growth)
end

local media_bytes = tonumber(redis.call("HGET", media, "bytes")) or 0

local function digests_in(list) return string.gmatch(list, '"digest":"(%x+)"') end

local function add_media(number, list, contents)
  local growth = #list
  redis.call("HSET", media, "list:" .. number, list)
  redis.call("ZADD", with_media, number, number)
  for digest in digests_in(list) do
    if redis.call("HINCRBY", media, "uses:" .. digest, 1) == 1 then
      redis.call("HSET", media, "content:" .. digest, contents[digest])
      growth = growth + #contents[digest]
    end
  end
  media_bytes = redis.call("HINCRBY", media, "bytes", growth)
end

local function remove_media(number)
  redis.call("ZREM", with_media, number)
  local list = redis.call("HGET", media, "list:" .. number)
  if not list then return end
  local freed = #list
  redis.call("HDEL", media, "list:" .. number)
  for digest in digests_in(list) do
    if redis.call("HINCRBY", media, "uses:" .. digest, -1) <= 0 then
      freed = freed + redis.call("HSTRLEN", media, "content:" .. digest)
      redis.call("HDEL", media, "uses:" .. digest, "content:" .. digest)
    end
  end
  media_bytes = redis.call("HINCRBY", media, "bytes", -freed)
end

-- An older release leaves the media of the records that it removes, and does not update "swept".
local function removals() return epoch .. " " .. whole(evicted) .. " " .. whole(deletes) end
local swept = redis.call("HGET", media, "swept")
if is_primary and media_bytes > 0 and swept ~= removals() then
  for _, number in ipairs(redis.call("ZRANGE", with_media, 0, -1)) do
    if redis.call("ZCOUNT", index, number, number) == 0 then remove_media(number) end
  end
end

local function remove(member)
  local id, number, size, model = parts_of(member)
  if media_bytes > 0 then remove_media(number) end
  local cause = redis.call("HGET", requests, "cause:" .. number)
  if cause then
    redis.call("HDEL", requests, "cause:" .. number)
    if redis.call("HINCRBY", requests, "calls:" .. cause, -1) <= 0 then
      redis.call("HDEL", requests, "calls:" .. cause)
      set_request(cause, nil)
    end
  end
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
    if count <= max_records and bytes + request_bytes + media_bytes <= max_bytes and not is_old then return oldest end
    remove(oldest)
    count, evicted = count - 1, evicted + 1
  end
end

local function add(contents, size, model, cause, list, fields)
  seq, ms, bytes = seq + 1, math.max(ms, now), bytes + size
  local id = whole(ms) .. "-" .. whole(seq)
  redis.call("XADD", records, id, unpack(fields))
  redis.call("ZADD", index, whole(seq), id .. " " .. size .. " " .. model)
  redis.call("ZADD", models, 0, model_member(model, seq))
  if list ~= "" then add_media(whole(seq), list, contents) end
  if cause ~= "" then
    redis.call("HSET", requests, "cause:" .. whole(seq), cause)
    redis.call("HINCRBY", requests, "calls:" .. cause, 1)
  end
  local first, last = "[" .. model, "[" .. model .. "~"
  if max_per_model > 0 and redis.call("ZLEXCOUNT", models, first, last) > max_per_model then
    remove_seq(string.match(redis.call("ZRANGEBYLEX", models, first, last, "LIMIT", 0, 1)[1], "%d+$"))
    evicted = evicted + 1
  end
end

-- The bytes that our records may take once a batch of `incoming` bytes is in, so that the host's own writes find room.
local function room_with(incoming)
  local bytes = bytes + media_bytes
  local room, info = is_full and bytes - incoming or max_bytes, redis.pcall("INFO", "memory")
  local limit = type(info) == "string" and tonumber(string.match(info, "maxmemory:(%d+)")) or 0
  if limit > 0 then
    local spare = HIGH_MARK * limit - string.match(info, "used_memory:(%d+)")
    room = math.min(room, math.max(OUR_SHARE * limit, bytes + spare))
  end
  return math.max(room, incoming)
end

if is_new_batch then
  local first_request = FIRST_ARGUMENT + 4
  local first_content = first_request + 2 * ARGV[FIRST_ARGUMENT + 2]
  local first_record = first_content + 2 * ARGV[FIRST_ARGUMENT + 3]
  local entries, contents, incoming, position = {}, {}, 0, first_record
  for at = first_content, first_record - 1, 2 do
    contents[ARGV[at]], incoming = ARGV[at + 1], incoming + #ARGV[at + 1]
  end
  while position <= #ARGV do
    local last = position + 4 + ARGV[position + 4]
    local size, model, cause, list = unpack(ARGV, position, position + 3)
    table.insert(entries, { size, model, cause, list, { unpack(ARGV, position + 5, last) } })
    incoming, position = incoming + size + #list, last + 1
  end
  if is_full and bytes + media_bytes < incoming then return redis.error_reply("OOM none of our records is left to make room") end
  max_bytes = math.min(max_bytes, room_with(incoming))
  redis.call("SET", writer, batch, "EX", WRITER_SECONDS)
  -- Records that overflowed a writer's queue leave a gap in the numbers, which is how subscribers learn of them.
  local lost = tonumber(ARGV[FIRST_ARGUMENT + 1])
  seq, dropped, changed = seq + lost, dropped + lost, true
  for _, entry in ipairs(entries) do add(contents, unpack(entry)) end
  for at = first_request, first_content - 1, 2 do
    if redis.call("HEXISTS", requests, "calls:" .. ARGV[at]) == 1 then set_request(ARGV[at], ARGV[at + 1]) end
  end
  set_expiry()
elseif action == "erase" then
  local last = tonumber(redis.call("ZRANGE", erasures, -1, -1, "WITHSCORES")[2]) or 0
  redis.call("ZADD", erasures, whole(math.max(time[1] * 1000000 + time[2], last + 1)), ARGV[FIRST_ARGUMENT])
  redis.call("PEXPIRE", erasures, ARGV[FIRST_ARGUMENT + 1])
elseif action == "delete" then
  for position = FIRST_ARGUMENT, #ARGV do remove_seq(ARGV[position]) end
  deletes, changed = deletes + 1, true
end

local oldest = trim()
if is_primary and media_bytes > 0 and swept ~= removals() then redis.call("HSET", media, "swept", removals()) end
if changed then
  redis.call("HSET", meta, "epoch", epoch, "seq", whole(seq), "ms", whole(ms), "bytes", whole(bytes),
    "evicted", whole(evicted), "dropped", whole(dropped), "deletes", whole(deletes),
    "records", redis.call("ZCARD", index))
end
local first_seq = oldest and tonumber(string.match(oldest, "^%d+%-(%d+)")) or seq + 1
local count = redis.call("ZCARD", index)
return { is_primary and 1 or 0, epoch, seq, ms, first_seq, count, bytes, evicted, dropped, deletes, now, media_bytes }
