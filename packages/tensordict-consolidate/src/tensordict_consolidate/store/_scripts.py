"""The three scripts that run on the server, each as one atomic step.

A read or a write is planned on the layout that the client last saw. The plan carries what it
relies on, and the script does nothing if that has changed since.
"""

# The fields of a leaf's record that say how its bytes are to be read.
GUARDED_FIELDS = ("shape", "dtype", "encoding", "homogeneous", "layout", "tag")
HEADER_FIELDS = (
    "batch_size", "device", "names", "tensorclass", "type", "count", "stack_dim",
    "inner_batch_size",
)  # fmt: skip
# The value of the version starts with a token of this length.
TOKEN_LENGTH = 32
# This key gets a new token with every write, which tells whether what was read still holds.
STAMP = "__write__"
# A hash of rows always has this field, so that one which was evicted differs from an empty one.
ROWS_MARK = "mark"


def _quoted(names: tuple[str, ...]) -> str:
    return ",".join(f"'{name}'" for name in names)


# KEYS: the version and the set of leaves. ARGV: the prefix of all keys, and the version and the
# number of leaves that the client knows. Returns nothing if those are current.
DESCRIBE = f"""
local call, prefix = redis.call, ARGV[1]
if call('GETRANGE', KEYS[1], 0, {TOKEN_LENGTH - 1}) == ARGV[2]
    and call('SCARD', KEYS[2]) == tonumber(ARGV[3]) then return false end
local version = call('GET', KEYS[1]) or ''
local function fields(key)
  local flat, found = call('HGETALL', prefix .. key), {{}}
  for i = 1, #flat, 2 do found[flat[i]] = flat[i + 1] end
  return found
end
local header, leaves = {{}}, {{}}
for _, name in ipairs({{{_quoted(HEADER_FIELDS)}}}) do
  header[name] = call('GET', prefix .. '__' .. name .. '__') or nil
end
for _, name in ipairs(call('SMEMBERS', KEYS[2])) do leaves[name] = fields('m:' .. name) end
return cjson.encode({{version=version, header=header, leaves=leaves, nodes=fields('__nodes__')}})
"""

# KEYS start as above, and ARGV with the plan. A plan refers to both by position.
_GUARD = f"""
local call, plan = redis.call, cjson.decode(ARGV[1])
local function stale()
  if plan.version and (call('GETRANGE', KEYS[1], 0, {TOKEN_LENGTH - 1}) ~= plan.version
      or call('SCARD', KEYS[2]) ~= plan.count) then return true end
  for _, guard in ipairs(plan.guards) do
    local found = call('HMGET', KEYS[guard[1]], {_quoted(GUARDED_FIELDS)})
    for i = 1, #found do found[i] = found[i] or '' end
    if table.concat(found, '|') ~= guard[2] then return true end
  end
end
"""

# A command costs the server about as much as copying 512 bytes, so runs that lie closer together
# than that are cut out of one range. Either way only the runs are sent. The replies to the plan's
# plain commands follow those to its steps.
READ = f"""{_GUARD}
if stale() then return false end
local out, sub = {{}}, string.sub
for n, step in ipairs(plan.steps) do
  local key, unit, runs, parts = KEYS[step[1]], step[2], plan.runs[step[3]], {{}}
  local first, last = runs[1] * unit, runs[#runs] * unit
  if last - first <= #runs * 256 then
    local span = call('GETRANGE', key, first, last - 1)
    for i = 2, #runs, 2 do
      parts[i / 2] = sub(span, runs[i - 1] * unit - first + 1, runs[i] * unit - first)
    end
  else
    for i = 2, #runs, 2 do
      parts[i / 2] = call('GETRANGE', key, runs[i - 1] * unit, runs[i] * unit - 1)
    end
  end
  out[n] = table.concat(parts)
end
for _, command in ipairs(plan.commands) do
  out[#out + 1] = call(command[1], KEYS[command[2]], unpack(command, 3))
end
return out
"""

# The server cannot undo half a script, so everything that could fail is checked first. Returns 0,
# -1 if the plan is stale, the number of the check that failed, or why the server would refuse.
WRITE = f"""{_GUARD}
local function forbidden(command, ...)
  if not redis.acl_check_cmd(command, ...) then return 'this user may not run ' .. command end
end
local function objection()
  if stale() then return -1 end
  if plan.stamp and call('GETRANGE', KEYS[plan.stamp[1]], 0, -1) ~= plan.stamp[2] then return -1 end
  for n, check in ipairs(plan.checks) do
    if call(check[1], KEYS[check[2]], unpack(check, 4)) ~= check[3] then return n end
  end
  for _, step in ipairs(redis.acl_check_cmd and plan.steps or {{}}) do
    local command, key, cause = step[1], KEYS[step[2]], nil
    if command == 'RENAME' then
      cause = forbidden(command, key, KEYS[step[3]]) or forbidden('PERSIST', KEYS[step[3]])
    elseif command == 'SETRANGE' then
      cause = forbidden(command, key, 0, '')
    else
      cause = forbidden(command, key, unpack({{'', ''}}, 1, math.min(step[4] - step[3] + 1, 2)))
    end
    if cause then return cause end
  end
  -- A full server judges a script by its first write, and lets a deletion pass. So try one first.
  local reply = plan.stores and redis.pcall('SETRANGE', KEYS[1], 0, '')
  if type(reply) == 'table' and string.find(reply.err, 'OOM') then return reply.err end
end
local ended, refusal = pcall(objection)
if refusal then
  for _, key in ipairs(plan.uploads) do redis.pcall('DEL', KEYS[key]) end
  return not ended and type(refusal) == 'table' and refusal.err or refusal
end
for _, step in ipairs(plan.steps) do
  local command, key = step[1], KEYS[step[2]]
  if command == 'RENAME' then
    call(command, key, KEYS[step[3]])
    call('PERSIST', KEYS[step[3]])
  elseif command == 'SETRANGE' then
    local data, unit, runs, done = ARGV[step[3]], step[4], plan.runs[step[5]], 0
    for i = 2, #runs, 2 do
      local size = (runs[i] - runs[i - 1]) * unit
      call(command, key, runs[i - 1] * unit, string.sub(data, done + 1, done + size))
      done = done + size
    end
  else
    call(command, key, unpack(ARGV, step[3], step[4]))
  end
end
return 0
"""
