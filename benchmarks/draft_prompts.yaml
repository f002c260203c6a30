# Model-written prompts for benchmarks/drafts.py. No bundle was calibrated or tuned on them.
open:
  - Why do leaves change colour in autumn?
  - Write a Python function that merges two sorted lists.
  - Give me a recipe for lentil soup.
  - How does a lidar measure distance?
  - Tell a short story about a lighthouse keeper.
  - What should I check before driving a forklift?
  - Explain the difference between TCP and UDP.
  - A tank holds 240 litres and drains at 8 litres a minute. When is it a quarter full?
  - Write a polite email that moves a meeting to Thursday.
  - Plan a two-day visit to Lisbon.
  - What caused the fall of the Western Roman Empire?
  - Write a poem about rain on a tin roof.
  - Write an SQL query for the five customers who spent the most.
  - How can I sleep better?
  - Describe how a PID controller works.
  - Suggest names for a delivery robot, with a reason for each.
  - Why does bread rise?
  - Write a bash script that deletes log files older than a week.
  - What are the rules of badminton, in brief?
  - My laptop will not connect to wifi. What can I try?
  - Compare lithium and lead-acid batteries for a small boat.
  - A train covers 180 km in two and a half hours. What is its mean speed?
  - Write a cover letter for a job as a warehouse supervisor.
  - Who was Ada Lovelace?
  - Explain inflation to a child of ten.
  - How do I repot an orchid?
  - Write a JavaScript function that removes duplicates from an array.
  - What is the difference between a virus and a bacterium?
  - Invent a bedtime story about a snail who wants to fly.
  - Make a weekly exercise plan for a beginner.
  - How do satellites stay in orbit?
  - What are the pros and cons of working from home?
  - Describe a JSON object for a weather station's reading.
  - Summarize the plot of Hamlet.
  - What should a robot do when it loses its position on the map?
  - Write a product description for a steel water bottle.
  - Solve 3x + 7 = 25, and show each step.
  - What does a Kalman filter do?
  - I feel nervous about a talk tomorrow. Have you any advice?
  - How is glass made?
  - Write a C function that reverses a string in place.
  - Which animals live in the Arctic, and how do they keep warm?
  - Draft a complaint about a parcel that arrived broken.
  - What is a git rebase, and when should I avoid one?
  - Give me five questions for a pub quiz about geography.
  - How do I change a bicycle's tyre?
  - Why is the sea salty?
  - Write a dialogue between a driver and a mechanic.
  - What is the role of a central bank?
  - Recommend three classic novels, and say what each is about.
spanish:
  - ¿Por qué el cielo es azul? Responde en español.
  - Escribe una receta de tortilla de patatas.
  - Explica en español cómo funciona un motor eléctrico.
  - Escribe un cuento corto sobre un perro y un robot.
  - ¿Qué debo visitar en Sevilla? Responde en español.
  - Escribe un correo para pedir un día libre.
  - Dame consejos en español para aprender a nadar.
  - ¿Quién fue Cervantes? Responde en español.
# Each of `edits` is asked of each of these texts.
texts:
  - >-
    The night shift began at ten, and the first pallets arrived twenty minutes later. Marta checked each label against the
    delivery note, while the robot carried the finished ones to aisle seven. Shortly after midnight the conveyor stopped,
    because a torn strap had caught in its rollers. It took two people half an hour to cut the strap free. By morning all
    forty pallets were on their shelves, and only one box of lamps was reported as damaged.
  - >-
    Before you charge the battery, park the vehicle on level ground and switch off the drive. Open the rear cover, and make
    sure that the connector is dry and clean. Push the plug in until it clicks, and wait for the green lamp to flash. A full
    charge takes about four hours. If the red lamp stays on for more than a minute, remove the plug and call the workshop.
    Never leave the cover open in the rain.
  - |
    def mean_speed(samples):
        total_distance = 0.0
        total_time = 0.0
        for sample in samples:
            if sample["time"] <= 0:
                continue
            total_distance += sample["distance"]
            total_time += sample["time"]
        if total_time == 0:
            raise ValueError("no sample has a positive time")
        return total_distance / total_time
  - |
    {"robot": "cart-12", "battery": 64, "position": {"aisle": 7, "shelf": 3, "level": 2},
     "tasks": [{"id": 101, "item": "blue paint", "count": 12, "done": true},
               {"id": 102, "item": "wood screws", "count": 400, "done": false},
               {"id": 103, "item": "masking tape", "count": 30, "done": false}]}
edits:
  - Repeat this exactly.
  - Correct any mistakes in this, and give the whole of it back.
  - Copy this, but write every number as 5.
