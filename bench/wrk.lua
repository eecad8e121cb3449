-- Sends the request in a file, with another user and another prompt each time.
-- The arguments are that file, and the number of users. `bench/load.py` writes the placeholders.
local head, middle, tail, users

function init(args)
  local text = io.open(args[1], "rb"):read("*a")
  local user_at, prompt_at = text:find("@user@", 1, true), text:find("@prompt-id@", 1, true)
  head, middle = text:sub(1, user_at - 1), text:sub(user_at + 6, prompt_at - 1)
  tail, users = text:sub(prompt_at + 11), tonumber(args[2])
  math.randomseed(os.time())
end

function request()
  local user, prompt = math.random(users), math.random(1e9)
  return head .. ("u%05d"):format(user) .. middle .. ("%011d"):format(prompt) .. tail
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(summary.requests, failed, latency:percentile(50))
end
