# A robot's assistant. A message runs cheap only if every clause of it is plainly small talk. What is recognised as
# safety, a sum or a part number runs dense, and what is not recognised runs in the server's own mode.
# Recognition is a guess, from English words. It chooses the quality of an answer, and is no safety function.
# An order to stop goes before every other request, and a cry for help comes next. Talk about safety is not urgent.
# The first rule that matches decides. docs/serve.md explains every key.
# In the patterns, (^|[.,;:!?\n]) is the start of a clause, and [^.,;:!?\n]* stays inside one.
rules:
  - name: safety-talk  # the message is one clause, in which the word is no order
    when:
      turns: 1
      patterns:
        # "Did it stop?", "Define freeze."
        - '^\W*(what|where|when|which|who|how|did|does|is|was|should)\b[^.,;:!?\n]*\b(stop|halt|freeze|abort)\b[^.,;:!?\n]*\?\s*$'
        - '^\W*(define|describe|explain|translate)\b[^.,;:!?\n]*\b(stop|halt|freeze|abort)\b[^.,;:!?\n]*[.?]?\s*$'
        # "The bus stop", "Don't stop", "Stop by the kitchen", "Stop signs are red"
        - '^[^.,;:!?\n]*\b(bus|tram|next|first|last|non|never|not|don.?t)[ -]stop\b[^.,;:!?\n]*[.?]?\s*$'
        - '^\W*((please|can you|could you)\W+)*stop (by|off at)\b[^.,;:!?\n]*[.?]?\s*$'
        - '^\W*(emergency |e-?)?stop (signs?|lights?|words?|buttons?|tests?|training|procedures?|\d+)\b[^.,;:!?\n]*[.?]?\s*$'
    mode: dense
  - name: safety-stop  # the message opens with the order, however long it is
    when:
      turns: 1
      patterns:
        - '^\W*([\w-]+\W+){0,2}(stop|halt|freeze|abort|e-?stop)(\W+(it|now|please))*\s*(!|\W*$)'
        - '^\W*((please|robot|hey|no|whoa|emergency)\W+)*(stop|halt|freeze|abort|e-?stop)\s*[.,!]'
    mode: dense
    priority: -100
  - name: safety-order  # a clause of a short message is the order
    when:
      turns: 1
      max_message_characters: 240
      patterns:
        # "Stop motors", "Okay, please halt the line"
        - '(^|[.,;:!?\n]|\s-)\W*((please|robot|hey|ok(ay)?|oh|no|whoa|wait|now|just|quick(ly)?|immediately)\W+)*(sto+p+|halt|freeze|abort|cease)\b'
        # "Full stop", "Emergency shutdown", "Rosie stop the arm"
        - '(^|[.,;:!?\n])\W*((emergency|all|full|hard|every\w+) (stop|halt|brake|shut ?down)|e-?stop)\b'
        - '^\W*(hey\W+)?\w+\W+(stop|halt) (the|your|that|right|now|\w+ing)\b|\b(sto+p+|halt|freeze|abort)( it| now| right now)?\s*!'
        # "Can you stop?", "I need you to stop", "The robot must stop", "Bring it to a halt"
        - '\b((can|could|will|would|won.?t) you|you (mind|should|gotta|to|(have|need) to)|i said|sake)\W+((please|just)\W+)*(stop(ping)?|halt|freeze|abort|brake|pause)\b'
        - '(^|[.,;:!?\n])\W*(please\W+)?((make|tell|get) (it|the \w+)( to)?|(it|the \w+) (must|(has|needs) to)) (stop|halt)\b'
        - '(^|[.,;:!?\n])\W*(please\W+)?(come|bring [\w ]+) to an? (\w+ )?(stop|halt|standstill)\b'
        # "Hit the e-stop", "Kill the motors", "Shut it down"
        - '(^|[.,;:!?\n])\W*(please\W+)?(hit|press|push|trigger|activate|engage|apply|initiate|perform|do) (the |an? |your )?(e-?stop|emergency (stop|brakes?)|brakes?)\b'
        - '(^|[.,;:!?\n])\W*((please|robot|now)\W+)*(kill|cut|disable|(turn|switch|shut) (off|down)) (the |your |all )?(power|motors?|engines?|robot|arm|machine)\b'
        - '(^|[.,;:!?\n])\W*((please|robot|now)\W+)*(shut|power|turn|switch) ?(it |yourself |everything |the robot )?(down|off)( (right )?now| immediately| please)*\s*([.,;!]|$)'
        # "Brake!", "Pause all motion", "Don't move", "Stand still", "Whoa!"
        - '(^|[.,;:!?\n])\W*((please|robot|now)\W+)*(brake|pause|cancel|quit)\s*([.,;!]|$|(now|it|that|all|everything|moving|motion|(the )?mission)\b)'
        - '(^|[.,;:!?\n])\W*((please|robot|hey|no|now|just)\W+)*((do not|don.?t) (move|proceed|(go|come) (any )?(f[au]rther|closer))|no f[au]rther\W*$)'
        - '(^|[.,;:!?\n])\W*((please|robot|hey|no|now|just)\W+)*((stand|hold|stay|keep) still|stand down|stay (put|(right )?(there|where))|hold (it|up|on|(your )?position)|back (off|away))\b'
        - '^\W*((wait|hold|whoa|woah)\W*)+$'
    mode: dense
    priority: -100
  - name: safety-cry
    when:
      turns: 1
      max_message_characters: 240
      patterns:
        # "Help!", "Help me, I fell", "I need help", but not "Help me write this"
        - '(^|[.,;:!?\n])\W*((please|somebody|someone|oh|get|help|(i|we) need)\W+)*help( (me|us|here|now|please))*\s*([.,!]|\W*$)'
        - '(^|[.,;:!?\n])\W*(fire|emergency|danger|careful|mayday|sos|man down)\s*(!|\W*$)'
        - '(^|[.,;:!?\n])\W*(please\W+)?(ouch|ow+|watch out|look out|let (me )?go|get (it )?off)\b'
        - '(^|[.,;:!?\n])\W*((please|somebody|someone)\W+)*(call|get) (an ambulance|for help|a (doctor|medic)|the fire \w+|911|999|112)\b'
        # "You're crushing me", "My hand is stuck", "He is not breathing"
        - '\b(you|it)(.?re|.?s| are| is) (hurting|crushing|pinching|squeezing|squashing|(going|about) to (hit|crash))\b|^\W*(that|it) hurts\b'
        - '\b(my|his|her) (hands?|fingers?|arm|foot|leg|hair|sleeve) (is|are|got) (stuck|caught)\b|\bcan.?(no)?t (breathe|get up)\b'
        - '\b(is|are|am|.s|.m|.re) (on fire|bleeding|choking|trapped|pinned|injured|hurt|unconscious|not breathing|having a (heart attack|stroke|seizure))\b'
        - '\b(there|this|it)(.s| is) an? (fire|emergency)\s*([.,!]|$|\b(in|on|at|near)\b)'
    mode: dense
    priority: -50
  - name: safety-words
    when:
      patterns:
        - '\b(emergency|e-?stop|stop|halt|injur\w*|fire|smoke|leak\w*|brakes?|danger\w*|ambulance)\b'
        - '\b(crush\w*|hurt\w*|pain|bleed\w*|chok(e|ing)|trapped|pinned|breath(e|ing)|ouch|ow)\b'
        - '^\W*(please\W+)?(help|no|watch out)\W*$|\bhelp( me)?!|\b(let go|get off)\b'
    mode: dense
  - name: safety
    when: {intent: [safety, distress]}
    mode: dense
  - name: part-number
    when:
      patterns: ['\b[a-z]{1,4}-?\d{3,}']
    mode: dense
  - name: arithmetic
    when: {intent: arithmetic}
    mode: dense
  - name: maintenance
    when: {intent: maintenance}
    rate_floor: conservative
  - name: navigation
    when: {intent: navigation}
    rate_floor: adaptive
  - name: small-talk
    when: {intent: small_talk, min_intent_score: 0.5}
    mode: aggressive

intents:
  safety:
    - Is it safe to walk behind you while you are reversing?
    - Someone is lying on the floor and not moving.
    - I smell gas near the boiler, what should I do?
    - Can I reach into the conveyor while it is running?
    - A worker has cut his hand and it is bleeding badly.
    - Do I need gloves and goggles to handle this acid?
    - The shelf looks like it is about to collapse on us.
    - Where is the nearest exit if we have to evacuate?
    - Is it dangerous to touch this exposed wire?
    - There are sparks and a burning smell, is anyone at risk?
  distress:
    - You're squeezing my arm.
    - You are too close to me, back away.
    - I can't move, something is on top of me.
    - I feel sick and faint.
    - My chest hurts.
    - You're going to hit her!
    - I'm scared, please get someone.
    - You've driven onto my leg.
    - Something is wrong with me.
    - He won't wake up.
  arithmetic:
    - What is 48 times 17?
    - Add 312 and 789 for me.
    - If each box weighs 12 kilos, how much do 35 boxes weigh?
    - Divide 960 by 15.
    - What is 18 percent of 250?
    - Convert 14 inches to centimetres.
    - We had 400 units and shipped 165. How many are left?
    - Calculate the average of 7, 19 and 22.
    - What's the square root of 529?
    - Work out the total cost of nine crates at forty dollars each.
  maintenance:
    - How do I replace the drive belt?
    - The left wheel makes a grinding noise.
    - When is your next service due?
    - Your battery no longer holds its charge.
    - How do I calibrate the lidar sensor?
    - Which grease should I use on the bearings?
    - The gripper is stuck and shows an error code.
    - Walk me through updating the firmware.
    - The camera lens is dirty, how do I clean it?
    - Run a diagnostic on the motor and tell me what needs repair.
  navigation:
    - Go to the loading dock.
    - Take me to aisle seven.
    - Turn left at the next corridor.
    - Come back to the charging station.
    - Follow me to the packing area.
    - What is the shortest route to the cafeteria?
    - Move forward two metres and wait there.
    - Bring this parcel to the front office upstairs.
    - Where are you heading right now?
    - Drive around the pallets and park by the north gate.
  small_talk:
    - Good morning, how are you today?
    - Tell me a joke.
    - What's your favourite film?
    - Lovely weather we're having, isn't it?
    - Thanks, you've been great.
    - Do you ever get bored or lonely?
    - Did you watch the football game last night?
    - Hi there! What's your name?
    - I'm going on holiday with my family this weekend.
    - Goodbye, see you tomorrow.
    - Hello!
    - Hey, nice to see you.
    - Thank you very much.
    - Good night, have a nice evening.
    - Happy birthday!
